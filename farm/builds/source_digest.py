"""A digest of the code that generates code, which in a checkout changes within a version."""

import functools
import hashlib
from pathlib import Path

from farm.host import install

# These can't change what a config compiles to. Any other package, a new one too, is taken to.
_BYSTANDERS = frozenset(
    {"agent", "api", "cli", "coordinator", "devices", "host", "measure", "nightly", "report"}
    | {"planning", "rpc", "search", "shipping", "store", "tuning", "vision"}
)
_SOURCES = (".py", ".c", ".h", ".in")


@functools.cache
def of_compiler(package: Path = Path(__file__).parents[1]) -> str:
    digest = hashlib.sha256(install.check_install().encode())
    for source in sorted(package.rglob("*")):
        if source.suffix in _SOURCES and source.relative_to(package).parts[0] not in _BYSTANDERS:
            digest.update(source.read_bytes())
    return digest.hexdigest()
