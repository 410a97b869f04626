"""Gets the libraries of ONNX Runtime and of Qualcomm's provider from their makers' packages."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from farm.errors import FarmError, InputError
from farm.host import cache, disk, paths, waiting
from farm.sources import downloads

VERSION = "1.32.0"
MAVEN = "https://repo.maven.apache.org/maven2"
_AAR = f"com/microsoft/onnxruntime/onnxruntime-android/{VERSION}/onnxruntime-android-{VERSION}.aar"
_ABIS = {"aarch64": "arm64-v8a", "armv7": "armeabi-v7a", "x86_64": "x86_64", "i686": "x86"}
_LIBRARY = re.compile(r"lib.*\.so(\.\d+)*")
# What the packages hold for Java, for language models and for debugging.
_UNUSED = ("*4j_jni.so", "libGenie.so", "*NetRunExtensions.so", "libQnnIr.so", "libQnnSaver.so")
_MOST_BYTES = 2 << 30
_DOWNLOAD_SECONDS = 1800.0


@dataclass(frozen=True)
class Wheel:
    """A file on PyPI. Its libraries don't use Python, so the one for 3.11 serves everyone."""

    name: str
    version: str
    platform: str
    sha256: str


# By the package and the CPU's family.
WHEELS = {
    ("onnxruntime", "x86_64"): Wheel(
        "onnxruntime",
        VERSION,
        "manylinux_2_28_x86_64",
        "5a34fc4dfeb5a7b4a74c95dcba1e773d722abda720b474edf1b0c419dc6d163d",
    ),
    ("onnxruntime", "aarch64"): Wheel(
        "onnxruntime",
        VERSION,
        "manylinux_2_28_aarch64",
        "2303372a85299b6757b0e11e1cbf13e410ddf7e10c37f4b37e99d1c90e7daf7c",
    ),
    ("onnxruntime_qnn", "aarch64"): Wheel(
        "onnxruntime_qnn",
        "2.7.0",
        "manylinux_2_34_aarch64",
        "ad08bbfebd7c07ffe83995418303215f46cb25a89e12676f47ee20c32002eaad",
    ),
}


def installed(package: str) -> list[Path]:
    """The libraries of a Python package on this machine, if it is there."""
    found = importlib.util.find_spec(package)
    if not (found and found.origin):
        return []
    folder = Path(found.origin).parent
    return libraries_in(folder) + libraries_in(folder.with_suffix(".libs"))


def of_wheel(wheel: Wheel) -> list[Path]:
    """The download is pip's, so that it follows the user's mirror, proxy and certificates."""

    def fill(folder: Path) -> None:
        with disk.scratch(folder.parent) as scratch:
            file = _download_with_pip(wheel, scratch)
            _verify(file, file.name, "sha256", wheel.sha256)
            _unpack(file, "*", folder)

    return _cached(f"{wheel.name}-{wheel.sha256[:16]}", fill)


def of_maven(family: str) -> list[Path]:
    """Those of the AAR for Android. A Maven repository has each file's SHA-1 beside it."""
    address = f"{(os.environ.get('FARM_MAVEN_URL') or MAVEN).rstrip('/')}/{_AAR}"

    def fill(folder: Path) -> None:
        with disk.scratch(folder.parent) as scratch:
            aar = scratch / PurePosixPath(_AAR).name
            downloads.download(f"{address}.sha1", scratch / "sha1", _MOST_BYTES)
            downloads.download(address, aar, _MOST_BYTES)
            _verify(aar, address, "sha1", (scratch / "sha1").read_text(errors="replace")[:40])
            _unpack(aar, _members(aar, family), folder)

    return _cached(f"android-{family}-{hashlib.sha256(address.encode()).hexdigest()[:16]}", fill)


def of_path(path: Path, family: str) -> list[Path]:
    """The libraries of a folder, a wheel or an AAR, or else the file itself."""
    if path.is_dir():
        return libraries_in(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check `onnxruntime` in the settings.")
    if path.suffix.lower() not in (".aar", ".whl"):
        return [path]
    name = f"own-{family}-{digest_of(path)[:16]}"
    return _cached(name, lambda folder: _unpack(path, _members(path, family), folder))


def libraries_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("lib*") if _is_used(path.name) and path.is_file())


def digest_of(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def _is_used(name: str) -> bool:
    return bool(_LIBRARY.fullmatch(name)) and not any(fnmatch(name, each) for each in _UNUSED)


def _cached(name: str, fill: Callable[[Path], None]) -> list[Path]:
    return libraries_in(cache.cached_folder(paths.cache() / "onnxruntime" / name, fill))


def _members(archive: Path, family: str) -> str:
    return f"jni/{_ABIS.get(family, family)}/*" if archive.suffix.lower() == ".aar" else "*"


def _download_with_pip(wheel: Wheel, folder: Path) -> Path:
    wanted = f"{wheel.name}=={wheel.version}"
    command = [sys.executable, "-m", "pip", "download", wanted, "--dest", str(folder), "--quiet"]
    command += ["--no-deps", "--only-binary=:all:", "--python-version=3.11", "--retries=1"]
    command += [f"--platform={wheel.platform}", "--no-input", "--disable-pip-version-check"]
    try:
        with waiting.mentioning(lambda: f"the download of {wanted}", _DOWNLOAD_SECONDS):
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_DOWNLOAD_SECONDS
            )
    except subprocess.TimeoutExpired:
        raise FarmError(f"pip didn't download {wanted} in {_DOWNLOAD_SECONDS:.0f} s.") from None
    if done.returncode:
        # Where the index is out of reach, pip says so in a warning, and then finds no version.
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        reason = next((line for line in lines if "Retrying" in line), lines[-1])
        raise FarmError(
            f"pip can't download {wanted} for {wheel.platform}: {reason.rpartition('>')[2]}. "
            "Check the network and pip's settings."
        )
    return next(folder.glob("*.whl"))


def _verify(file: Path, label: str, algorithm: str, expected: str) -> None:
    if (found := digest_of(file, algorithm)) != expected.lower():
        raise FarmError(
            f"The download of {label} is damaged or was replaced: its {algorithm} is {found}, "
            f"not {expected!r}. Try again, or check the mirror."
        )


def _unpack(archive: Path, members: str, folder: Path) -> None:
    """Into one flat folder, as they will lie on the device."""
    try:
        with zipfile.ZipFile(archive) as opened:
            wanted = [
                member
                for member in opened.infolist()
                if fnmatch(member.filename, members) and _is_used(Path(member.filename).name)
            ]
            if not wanted:
                raise InputError(f"{archive.name} has no library that matches {members}.")
            if sum(member.file_size for member in wanted) > _MOST_BYTES:
                raise InputError(f"{archive.name} holds more than {_MOST_BYTES >> 30} GiB.")
            for member in wanted:
                place = folder / Path(member.filename).name
                with opened.open(member) as source, place.open("wb") as file:
                    shutil.copyfileobj(source, file)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{archive.name} is not a whole wheel or AAR: {error}.") from None
