import os
import pickle
import re
import struct
import subprocess

import pytest

from farm.errors import FarmError
from farm.ir.target import Target
from farm.settings import DeviceSettings, Settings
from farm.toolchains import toolchain_for
from farm.toolchains.custom import custom_toolchain
from farm.toolchains.elf import check_machine
from farm.toolchains.ndk import find_ndk
from tests.support import ndk
from tests.support.disks import DAMAGES
from tests.support.tools import require

PHONE = Target("aarch64-unknown-linux-android")
BOARD = Target("aarch64-unknown-linux-gnu")
PC = Target("x86_64-unknown-linux-gnu")


@pytest.fixture(autouse=True)
def no_ndk(monkeypatch):
    for variable in ("TVM_NDK_CC", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT", "ANDROID_HOME"):
        monkeypatch.delenv(variable, raising=False)


def object_file(toolchain, folder):
    (folder / "k.cc").write_text("int answer() { return 42; }")
    toolchain.run([*toolchain.cxx, "-O1", "-fPIC", "-c", "k.cc", "-o", "k.o"], 300)
    return folder / "k.o"


def test_zig_links_for_the_target_and_for_no_other(tmp_path):
    toolchain = pickle.loads(pickle.dumps(toolchain_for(BOARD, Settings())))
    code = object_file(toolchain, tmp_path)
    toolchain.link([code], tmp_path / "k.so")
    assert struct.unpack_from("<HH", (tmp_path / "k.so").read_bytes(), 16) == (3, 183)
    with pytest.raises(FarmError, match="linked for aarch64, but the device is x86_64"):
        toolchain_for(PC, Settings()).link([code], tmp_path / "k.so")
    with pytest.raises(FarmError, match="not an ELF file"):
        check_machine(tmp_path / "k.cc", BOARD)
    with pytest.raises(FarmError, match=r"cannot open .*missing\.o"):
        toolchain.link([tmp_path / "missing.o"], tmp_path / "k.so")


def test_a_devices_own_compiler_is_used_for_its_key_alone(tmp_path):
    device = DeviceSettings(name="a", key="own", via="local", toolchain=(require("c++"), "-O1"))
    settings = Settings(devices=(device,))
    assert toolchain_for(PC, settings, "other").name.startswith("Zig")
    toolchain = toolchain_for(Target("armv7-unknown-linux-gnueabihf"), settings, "own")
    assert toolchain.cxx == device.toolchain
    with pytest.raises(FarmError, match="but the device is armv7"):
        toolchain.link([object_file(toolchain, tmp_path)], tmp_path / "k.so")


def test_where_the_ndk_is_looked_for(tmp_path):
    roots = {name: ndk.make_ndk(tmp_path / name) for name in ("set", "cc", "home", "root")}
    ndk.make_ndk(tmp_path / "sdk/ndk/9.0.1", "9.0.1")
    newest = ndk.make_ndk(tmp_path / "sdk/ndk/28.0.1", "28.0.1-beta1")
    compiler = "toolchains/llvm/prebuilt/linux-x86_64/bin/aarch64-linux-android24-clang"
    environment = {
        "TVM_NDK_CC": str(roots["cc"] / compiler),
        "ANDROID_NDK_HOME": str(roots["home"]),
        "ANDROID_NDK_ROOT": str(roots["root"]),
        "ANDROID_HOME": str(tmp_path / "sdk"),
    }
    assert find_ndk(roots["set"], environment)[0] == roots["set"]
    for variable, root in zip(list(environment), [*list(roots.values())[1:], newest], strict=True):
        assert find_ndk(None, environment) == (root, variable)
        del environment[variable]


def test_a_missing_wrong_or_old_ndk_says_how_to_get_one(tmp_path):
    old = ndk.make_ndk(tmp_path / "old", "21.4.7075529")
    for root, cause in ((None, "No Android NDK"), (tmp_path, "not an Android NDK"), (old, "r21")):
        with pytest.raises(FarmError, match=f"{cause}.*developer.android.com/ndk/downloads"):
            toolchain_for(PHONE, Settings(ndk=root))


# The expected arguments are those of the NDK's Build System Maintainers Guide.
@pytest.mark.parametrize(
    ("triple", "clang_target"),
    [
        ("aarch64-unknown-linux-android", "aarch64-linux-android23"),
        ("armv7-unknown-linux-androideabi", "armv7a-linux-androideabi23"),
        ("x86_64-unknown-linux-android", "x86_64-linux-android23"),
        ("i686-unknown-linux-android", "i686-linux-android23"),
    ],
)
def test_the_ndk_is_given_its_own_triples(tmp_path, triple, clang_target):
    toolchain = toolchain_for(Target(triple), Settings(ndk=ndk.make_ndk(tmp_path / "ndk")))
    assert toolchain.cxx[1:] == (f"--target={clang_target}",)
    assert "-static-libstdc++" in toolchain.program_flags


@pytest.mark.slow
def test_an_android_library_has_a_soname_libm_and_16_kb_pages(tmp_path):
    root = ndk.make_ndk(tmp_path / "ndk")
    toolchain = toolchain_for(PHONE, Settings(ndk=root))
    toolchain.link([object_file(toolchain, tmp_path)], tmp_path / "model.so")
    arguments = ndk.calls(root)[-1]
    pages = "-Wl,-z,max-page-size=16384,-z,common-page-size=16384"
    assert {"-shared", "-Wl,-soname=model.so", pages} <= set(arguments)
    assert arguments[-1] == "-lm"


@pytest.mark.parametrize(("system", "least"), [("android", 16384), ("gnu", 4096)])
def test_a_devices_own_compiler_aligns_for_16_kb_pages_on_android(tmp_path, system, least):
    target = Target(f"{os.uname().machine}-unknown-linux-{system}")
    toolchain = custom_toolchain(target, (require("c++"), "-Wl,-z,max-page-size=4096"))
    code = object_file(toolchain, tmp_path)
    toolchain.link([code], tmp_path / "k.so")
    toolchain.run([*toolchain.cxx, "-shared", "k.o", *toolchain.program_flags, "-o", "r.so"], 300)
    for name in ("k.so", "r.so"):
        headers = subprocess.check_output([require("readelf"), "-lW", name], text=True)
        assert set(re.findall(r"LOAD .* (0x\w+)\n", headers)) == {hex(least)}


@pytest.mark.slow
@pytest.mark.parametrize("triple", ["armv7-unknown-linux-gnueabihf", "i686-unknown-linux-gnu"])
def test_zig_uses_nothing_damaged_from_its_cache(tmp_path, monkeypatch, triple):
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    toolchain = toolchain_for(Target(triple), Settings())
    (tmp_path / "k.cc").write_text(
        "long long ratio(long long a, long long b) { return a / b; }"
        "float squash(float x) { return __builtin_tanhf(x); }"
    )

    def build():
        with toolchain.compiling() as compiler:
            compiler.run([*compiler.cxx, "-O1", "-fPIC", "-c", "k.cc", "-o", "k.o"], 300)
        toolchain.link([tmp_path / "k.o"], tmp_path / "k.so")
        return subprocess.check_output([require("readelf"), "-W", "--dyn-syms", "k.so"], text=True)

    symbols = build()
    assert "tanhf@GLIBC" in symbols
    # The helper that divides is linked in, unless the device's C library has it.
    assert all("@GLIBC" in name for name in re.findall(r"UND (\S+)", symbols))
    for path in list(tmp_path.glob("cache/zig/**/*.[oa]")):
        DAMAGES["truncated"](path)
    assert build() == symbols
