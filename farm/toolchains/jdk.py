"""The Java Development Kit, which compiles an AAR's classes."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.errors import FarmError

_SECONDS = 300
# Java 8 suits every Android Gradle plugin, and newer compilers would only warn that it is old.
# Without -parameters, javac 21 writes nameless parameters, on which older dexers crash.
_FLAGS = ("--release", "8", "-Xlint:all,-options", "-Werror", "-parameters", "-encoding", "UTF-8")
_HOW_TO_GET = (
    "--aar needs a JDK, version 11 or later. Install one (on Debian or Ubuntu: apt install "
    "default-jdk-headless), or set JAVA_HOME to the folder of one."
)


@dataclass(frozen=True)
class Jdk:
    """`javac` is its compiler, or a script that stands for it."""

    javac: Path

    @property
    def header_flags(self) -> list[str]:
        """Include flags for jni.h. They come last, so the NDK's compiler uses its own copy."""
        home = self.javac.resolve().parent.parent
        headers = [*home.glob("include/jni.h"), *home.glob("include/*/jni_md.h")]
        return [word for header in headers for word in ("-idirafter", str(header.parent))]

    def compile(self, sources: Sequence[Path], classes: Path) -> None:
        javac = self.javac
        # The class path is stated so that the user's CLASSPATH has no say.
        command = [javac, *_FLAGS, "-classpath", classes, "-d", classes, *sources]
        try:
            done = subprocess.run(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise FarmError(f"Can't run {javac}: {error}. {_HOW_TO_GET}") from None
        if done.returncode:
            detail = "\n".join((done.stderr + done.stdout).strip().splitlines()[:5])
            raise FarmError(f"{javac} failed: {detail}\n{_HOW_TO_GET}")


def find_jdk(environment: Mapping[str, str] = os.environ) -> Jdk:
    """The one in JAVA_HOME, else the one whose javac is on PATH."""
    if environment.get("JAVA_HOME"):
        home = Path(environment["JAVA_HOME"]).expanduser().absolute()
        if not (home / "bin" / "javac").is_file():
            raise FarmError(f"JAVA_HOME leads to {home}, which has no bin/javac. {_HOW_TO_GET}")
        return Jdk(home / "bin" / "javac")
    if javac := shutil.which("javac", path=environment.get("PATH")):
        return Jdk(Path(javac).absolute())
    raise FarmError(f"No javac was found. {_HOW_TO_GET}")
