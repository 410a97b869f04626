"""Why an agent that answers heartbeats starts no session, from what it and ssh have said."""

import re
from collections.abc import Iterable


def explain_refusal(lines: Iterable[str], via: str) -> str | None:
    for line in lines:
        if users := re.search(r"The agent refused user (\d+): it serves only user (\d+)", line):
            peer, own = users.groups()
            refusal = f"Its agent serves only its own user ({own}), and was reached as"
            if via == "ssh" and peer == "0":
                return (
                    f"{refusal} root. Dropbear 2024.84 to 2025.88 forwards Unix sockets as root "
                    "(CVE-2025-14282). Upgrade it to 2025.89 or later, or use OpenSSH."
                )
            return f"{refusal} user {peer}. Run it as the user that forwards its socket."
        if via == "ssh" and (failure := re.search(r"channel \d+: open failed: (.*)", line)):
            cause = failure[1].strip(": ")
            return (
                f"Its ssh server doesn't forward the agent's Unix socket ({cause}). Use Dropbear "
                "2025.89 or later, or OpenSSH with AllowStreamLocalForwarding."
            )
    return None
