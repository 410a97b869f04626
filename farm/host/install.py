"""Checks that the installed TVM is the one that farm was made for, without importing it."""

from importlib import metadata

from farm.errors import FarmError

# As in pyproject.toml. With a newer ffi, TVM imports and compiles but then segfaults.
REQUIRED = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}


def check_install() -> str:
    """TVM's version."""
    for package, required in REQUIRED.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            found = "none"
        if found != required:
            pins = " ".join(f"{name}=={version}" for name, version in REQUIRED.items())
            raise FarmError(
                f"farm needs {package} {required}, but found {found}. Run: pip install {pins}"
            )
    return REQUIRED["apache-tvm"]
