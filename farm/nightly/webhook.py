"""Posts a night's summary."""

import html
import http.client
import json
import threading
import urllib.request

from farm.nightly.results import NightResult

TIMEOUT_SECONDS = 15.0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A handler that refuses redirects.

    urllib would follow with a GET, and lose the summary without a word.
    """

    def redirect_request(self, *arguments: object, **keywords: object) -> None:
        return None


def post(url: str, night: NightResult) -> str | None:
    """Returns a warning if it fails. The warning leaves out the URL, which is often a secret."""
    # Chat services show `text`, and read <, > and & in it as markup.
    document = {"text": html.escape(night.summary(), quote=False), **night.to_json()}
    failures = [f"no answer within {TIMEOUT_SECONDS:.0f} s"]

    def send() -> None:
        try:
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(url, json.dumps(document).encode(), headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
            failures.clear()
        except (ValueError, http.client.InvalidURL):
            failures[:] = ["its URL is malformed"]
        except (OSError, http.client.HTTPException) as error:
            failures[:] = [str(error)]

    # A socket's timeout starts again with every byte, so the deadline is kept here.
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    sender.join(TIMEOUT_SECONDS)
    reason = next(iter(failures), None)
    return reason and f"The webhook failed: {reason}. Check `webhook` in the settings."
