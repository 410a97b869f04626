"""An Android archive: a model's libraries, with the Java classes and JNI code that call them."""

import shutil
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.backends import backend_of
from farm.host import disk
from farm.runtime.embedded import HEADER
from farm.shipping.bundle import library_folder
from farm.toolchains import Toolchain
from farm.toolchains.jdk import Jdk
from farm.toolchains.ndk import API_LEVEL

_SOURCES = Path(__file__).with_name("android")
# Java's, then Kotlin's.
_KEYWORDS = """
    abstract assert boolean break byte case catch char class const continue default do double else
    enum extends false final finally float for goto if implements import instanceof int interface
    long native new null package private protected public return short static strictfp super switch
    synchronized this throw throws transient true try void volatile while
    as fun in is object typealias typeof val var when
"""
_MANIFEST = """\
<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="{package}">
    <uses-sdk android:minSdkVersion="{api_level}" />
{application}</manifest>
"""
# From Android 12, an app may only load the maker's libraries that it names.
_USES = '        <uses-native-library android:name="{}" android:required="false" />\n'
_KEEP_RULES = """\
# The JNI library finds its class and methods by name.
-keep class {package}.* {{ *; }}
"""


def java_package(name: str) -> str:
    """Each model has its own, so that an app can hold any number."""
    return f"farm.{name}_" if name in _KEYWORDS.split() else f"farm.{name}"


def write_aar(path: Path, name: str, libraries: Sequence[tuple[Toolchain, Path]], jdk: Jdk) -> None:
    """`libraries` has one for each ABI, built under `name`, with the toolchain that linked it."""
    package = java_package(name)
    drivers = dict.fromkeys(backend_of(toolchain.target).driver for toolchain, _ in libraries)
    uses = "".join(_USES.format(n) for each in drivers if each for n in each.android_libraries)
    application = f"    <application>\n{uses}    </application>\n" if uses else ""
    with disk.scratch() as scratch:
        entries: dict[str, Path | str] = {
            "AndroidManifest.xml": _MANIFEST.format(
                package=package, api_level=API_LEVEL, application=application
            ),
            "classes.jar": write_jar(scratch / "classes.jar", name, jdk),
            "proguard.txt": _KEEP_RULES.format(package=package),
            "R.txt": "",
            "res/": "",
        }
        for toolchain, library in libraries:
            abi = Path(library_folder(toolchain.target)).name
            (scratch / abi).mkdir()
            entries[f"jni/{abi}/lib{name}.so"] = library
            glue = write_jni_library(scratch / abi, name, library, toolchain, jdk)
            entries[f"jni/{abi}/{glue.name}"] = glue
        _write_zip(path, entries)


def write_jar(path: Path, name: str, jdk: Jdk) -> Path:
    """`name` is a checked identifier, and so is safe in source code."""
    with disk.scratch() as scratch:
        for source in _SOURCES.glob("*.java"):
            text = source.read_text(encoding="utf-8")
            text = text.replace("package farm.model;", f"package {java_package(name)};")
            text = text.replace('LIBRARY = "model";', f'LIBRARY = "{name}";')
            (scratch / source.name).write_text(text, encoding="utf-8")
        classes = scratch / "classes"
        classes.mkdir()
        jdk.compile(sorted(scratch.glob("*.java")), classes)
        compiled = sorted(classes.rglob("*.class"))
        _write_zip(path, {file.relative_to(classes).as_posix(): file for file in compiled})
    return path


def write_jni_library(
    folder: Path, name: str, library: Path, toolchain: Toolchain, jdk: Jdk
) -> Path:
    """No model's name has a hyphen, so this file's can't be another model's."""
    path = folder / f"lib{name}-jni.so"
    owner = f"{java_package(name)}.Native".replace(".", "/")
    flags = ["-Werror", f"-DFARM_PREFIX={name}_", f'-DFARM_CLASS="{owner}"', f"-I{HEADER.parent}"]
    with disk.scratch() as scratch:
        toolchain.compile_c(_SOURCES / "jni.c", scratch / "jni.o", *flags, *jdk.header_flags)
        toolchain.link_library([scratch / "jni.o", library], path, ["JNI_OnLoad"])
    return path


def _write_zip(path: Path, entries: Mapping[str, Path | str]) -> None:
    """With no dates, so that the same build gives the same bytes. Weights wouldn't compress."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o40755 if entry.is_dir() else 0o100644) << 16
            if isinstance(content, str):
                archive.writestr(entry, content)
                continue
            entry.file_size = content.stat().st_size
            with content.open("rb") as source, archive.open(entry, "w") as member:
                shutil.copyfileobj(source, member)
