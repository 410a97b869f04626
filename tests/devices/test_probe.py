import subprocess
from dataclasses import replace

import pytest

from farm.devices import facts as raw
from farm.devices.arm_cores import CORE_TYPES
from farm.devices.facts import CPU_FOLDER, Facts
from farm.devices.local import local_class
from farm.devices.probe import declared_class, probe
from farm.errors import FarmError
from farm.ir.target import Target
from farm.runtime import embedded
from farm.settings import DeviceSettings
from farm.settings.values import parse_cpus
from farm.toolchains.zig import zig_toolchain
from tests.support.tools import require

DEVICE = DeviceSettings(name="a", key="a", via="local")
A53, A55, A76 = 0xD03, 0xD05, 0xD0B
PHONE, BOARD = "aarch64-unknown-linux-android", "aarch64-unknown-linux-gnu"
X86_V3 = "sse2 lm ssse3 sse4_1 sse4_2 popcnt avx avx2 fma f16c bmi1 bmi2 movbe abm"

# Name: triple, mcpu, fast cores, some of the features.
SAMPLES = {
    "pixel-8": (PHONE, "cortex-x3", "4-8", "+sve2 +i8mm"),
    "snapdragon-8-gen2": (BOARD, "cortex-x3", "3-7", "-sve -sve2 +i8mm"),
    "snapdragon-8-gen3": (BOARD, "cortex-x4", "2-7", "-sve -sve2 +bf16"),
    "snapdragon-sm8750": (BOARD, "oryon-1", "0-7", "-sve +dotprod"),
    "galaxy-s9-global": (PHONE, "exynos-m3", "4-7", "-fullfp16 -lse +neon"),
    "galaxy-s9-us": (PHONE, "cortex-a75", "4-7", "+fullfp16 -dotprod"),
    "pixel-2-xl": (PHONE, "cortex-a73", "4-7", "-fullfp16"),
    "huawei-mate-20": (PHONE, "cortex-a76", "4-7", "+fullfp16 +dotprod +rdm"),
    "meizu-pro-7-plus": (PHONE, "cortex-a73", "4,8", "+neon"),
    "moto-g-gen5": ("armv7-unknown-linux-androideabi", "cortex-a53", "0-3", "+neon +vfp4"),
    "zenfone-2": ("i686-unknown-linux-android", "pentium4", "0-3", "+sse4.2 -avx"),
    "rk3399": (BOARD, "cortex-a72", "4-5", "-dotprod"),
    "rk3588": (BOARD, "cortex-a76", "4-7", "+dotprod"),
    "rpi2-armv7": ("armv7-unknown-linux-gnueabihf", "cortex-a7", "0-3", "+neon"),
    "rpi4": (BOARD, "cortex-a72", "0-3", "+neon -lse"),
    "rpi5": (BOARD, "cortex-a76", "0-3", "+dotprod"),
}


def sample_facts(folder):
    def text(name):
        return (folder / name).read_text() if (folder / name).exists() else ""

    sysfs, properties = (
        raw.parse_files(text("sysfs.txt")),
        raw.parse_properties(text("getprop.txt")),
    )
    return Facts(text("cpuinfo.txt"), sysfs, properties)


def arm(*parts, features="fp asimd", **fields):
    blocks = (
        f"processor\t: {index}\nFeatures\t: {features}\n"
        f"CPU implementer\t: 0x41\nCPU part\t: {part:#x}\n"
        for index, part in enumerate(parts)
        if part
    )
    return Facts("\n".join(blocks), **fields)


def x86(count, flags=X86_V3, **fields):
    block = "processor : {}\nvendor_id : GenuineIntel\ncpu family : 6\nmodel : 151\nflags : {}\n"
    return Facts("\n".join(block.format(index, flags) for index in range(count)), **fields)


def class_of(facts, **settings):
    return probe(facts, DeviceSettings(name="a", key="a", via="local", **settings)).device_class


@pytest.mark.parametrize("name", SAMPLES)
def test_real_devices(samples, name):
    triple, mcpu, cpus, features = SAMPLES[name]
    found = probe(sample_facts(samples / "devices" / name), DEVICE)
    target = found.device_class.target
    assert (target.mtriple, target.mcpu) == (triple, mcpu)
    assert tuple(sorted(found.cpus)) == parse_cpus(cpus)
    assert found.device_class.threads == len(found.cpus)
    assert set(features.split()) <= set(target.mattr)


def test_a_class_that_was_stored_without_dot_products_keeps_its_id(samples):
    found = class_of(sample_facts(samples / "devices/huawei-mate-20"))
    assert found.id == "android-aarch64-4ed6482b"


@pytest.mark.parametrize(("told", "length"), [("32", 32), ("64", 64), ("", 64), ("7", 64)])
def test_sme2_and_its_vector_length_change_the_target_but_not_the_class(told, length):
    sysfs = raw.parse_files(f"{raw.SME_VECTOR_BYTES}:{told}" if told else "")
    plain, first, second = (
        class_of(arm(0xD8C, features=f"fp asimd {flags}", sysfs=sysfs))
        for flags in ("", "sme", "sme sme2")
    )
    assert plain == first == replace(second, target=second.target.without_matrix_unit())
    assert (first.target.matrix_bytes, second.target.matrix_bytes) == (0, length)
    facts = arm(0xD8C, features="fp asimd sme sme2", sysfs=sysfs)
    assert not class_of(facts, target={"mattr": "-sme2"}).target.matrix_bytes


def test_llvm_knows_every_cpu_and_ends_with_the_stated_features():
    import tvm
    from tvm.target import codegen

    def described(target):
        return tvm.target.Target(target.for_tvm(1))

    known = {}
    for implementer, part in CORE_TYPES:
        for machine, features in (("aarch64", "fp asimd asimddp"), ("armv7l", "vfpv3 neon")):
            cpuinfo = arm(part, features=features).cpuinfo.replace("0x41", hex(implementer))
            target = class_of(Facts(cpuinfo, machine=machine)).target
            if machine not in known:
                known[machine] = list(codegen.llvm_get_cpu_archlist(described(target)))
            assert target.mcpu in known[machine]
            enabled = set(codegen.llvm_get_cpu_features(described(target)))
            assert "neon" in enabled, target
            assert not {feature[1:] for feature in target.mattr if feature[0] == "-"} & enabled


def test_an_unknown_cpu_is_generic_with_its_own_features():
    found = probe(arm(A55, A55, 0xFFF, 0xFFF, features="fp asimd asimddp"), DEVICE)
    assert (found.device_class.target.mcpu, sorted(found.cpus)) == ("generic", [2, 3])
    assert {"+neon", "+dotprod", "-sve"} <= set(found.device_class.target.mattr)
    assert class_of(Facts("", machine="aarch64")).target.mattr[0] == "+neon"


def of_cores(*cores):
    """From a kernel that reports nothing past Armv8.0. Each is an implementer, variant and part."""
    block = "processor : {}\nFeatures : fp asimd\nCPU implementer : {:#x}\nCPU variant : {:#x}\n"
    block += "CPU part : {:#05x}\n"
    return "\n".join(block.format(index, *core) for index, core in enumerate(cores))


UNREPORTED = [
    (of_cores((0x41, 1, A55), (0x41, 0, A76)), "dotprod fullfp16 rdm"),
    (of_cores((0x41, 0, A55), (0x41, 0, A76)), "fullfp16 rdm"),
    (of_cores((0x41, 1, A55), (0x41, 1, 0xD0A)), "fullfp16 rdm"),
    (of_cores((0x41, 1, A55), (0x53, 1, 0x002)), ""),  # a Galaxy S9
    (of_cores((0x41, 1, A55), (0x99, 1, A76)), ""),
]


@pytest.mark.parametrize(("cpuinfo", "features"), UNREPORTED, ids=range(len(UNREPORTED)))
def test_features_that_every_core_is_known_to_have(cpuinfo, features):
    mattr = class_of(Facts(cpuinfo, machine="aarch64")).target.mattr
    assert {each[1:] for each in mattr if each[0] == "+"} == {"neon", *features.split()}


PRINT_FEATURES = """
#include "cpu.c"
const Library library;
int main(void) { unsigned words[WORDS]; read_features(words); printf("%u", words[0]); }
"""


@pytest.mark.slow
def test_a_library_knows_the_same_of_each_core_as_the_probe(tmp_path):
    toolchain = zig_toolchain(Target(BOARD))
    (tmp_path / "main.c").write_text(PRINT_FEATURES)
    flags = f"-I{embedded.FOLDER}", *embedded.ffi_headers()
    toolchain.compile_c(tmp_path / "main.c", tmp_path / "main.o", *flags)
    toolchain.compile_c(embedded.FOLDER / "errors.c", tmp_path / "errors.o", *flags)
    objects = map(str, tmp_path.glob("*.o"))
    toolchain.run(
        [toolchain.cxx[0], "cc", *toolchain.cxx[2:], *objects, "-o", f"{tmp_path}/a"], 600
    )
    (tmp_path / "proc").mkdir()
    (tmp_path / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    alone = [of_cores((maker, n, part)) for maker, part in CORE_TYPES for n in range(3)]
    for cpuinfo in alone + [cpuinfo for cpuinfo, _ in UNREPORTED]:
        (tmp_path / "proc/cpuinfo").write_text(cpuinfo)
        command = [require("qemu-aarch64"), "-L", tmp_path, "-cpu", "cortex-a53", tmp_path / "a"]
        word = int(subprocess.run(command, capture_output=True, check=True).stdout)
        mattr = class_of(Facts(cpuinfo, machine="aarch64")).target.mattr
        for name, bit in {"fullfp16": 10, "rdm": 12, "dotprod": 20}.items():
            assert word >> bit & 1 == (f"+{name}" in mattr), (name, cpuinfo)


def test_an_old_kernel_that_prints_the_part_once():
    cpuinfo = "processor : 0\n\nprocessor : 1\n\nFeatures : neon\n"
    cpuinfo += "CPU implementer : 0x41\nCPU part : 0xc09"
    found = probe(Facts(cpuinfo, machine="armv7l"), DEVICE)
    assert (found.device_class.target.mcpu, found.cpus) == ("cortex-a9", (0, 1))


def test_the_userland_decides_the_triple():
    assert class_of(arm(A76, machine="aarch64", bits=32)).target.mtriple.startswith("armv7")
    assert "+neon" in class_of(arm(A76, machine="aarch64", bits=32)).target.mattr
    assert class_of(x86(1, machine="x86_64", musl=True)).target.mtriple.endswith("musl")


def test_x86_levels_hybrids_and_hardware_threads():
    assert class_of(x86(1, "sse2 lm")).target.mcpu == "x86-64"
    assert class_of(x86(1)).target.mcpu == "x86-64-v3"
    wide = X86_V3 + " avx512f avx512bw avx512cd avx512dq avx512vl"
    assert class_of(x86(1, wide)).target.mcpu == "x86-64-v4"
    assert class_of(x86(1, wide)).id != class_of(x86(1)).id
    sysfs = {
        f"{CPU_FOLDER}/cpu{n}/topology/thread_siblings_list": f"{n & 2}-{n | 1}" for n in range(4)
    }
    found = probe(x86(6, sysfs={**sysfs, raw.EFFICIENCY_CORES: "4-5"}), DEVICE)
    assert (found.device_class.threads, found.cpus_for(2)) == (2, (0, 2))
    assert found.cpus_for(7) == (0, 2, 1, 3, 4, 5, 0)


def test_what_changes_a_class_and_what_does_not():
    board = arm(A55, A55, A76, A76)
    usual = class_of(board).id
    assert usual == "linux-aarch64-522dc9c2"  # Stored trials are filed under it.
    assert class_of(arm(A55, None, A76, None)).id == usual
    assert class_of(replace(board, release="7.0"), threads=1, cpus=[3]).id == usual
    others = [
        class_of(board, cpus=[0, 1]),
        class_of(board, target={"mcpu": "cortex-a53"}),
        class_of(arm(A53, A53, A76, A76)),
        class_of(replace(board, properties={"ro.product.cpu.abi": "arm64-v8a"})),
        class_of(board, emulator="qemu-aarch64", target={"mtriple": BOARD}),
        declared_class(
            DeviceSettings(name="a", key="a", via="external", target={"mtriple": BOARD}), 1
        ),
    ]
    assert len({usual, *(other.id for other in others)}) == 7
    assert [other.emulated for other in others].count(True) == 1


def test_cores_that_are_not_there_are_refused():
    with pytest.raises(FarmError, match="core 9"):
        class_of(arm(A53), cpus=[9])


def test_the_shell_probe_agrees_with_the_local_one():
    output = subprocess.run(["sh", "-c", raw.FACTS_SCRIPT], capture_output=True, text=True).stdout
    found = class_of(raw.parse_facts("Welcome!" + output.replace("\n", "\r\n")))
    assert (found.id, found.target) == (local_class().id, local_class().target)
    with pytest.raises(FarmError, match="account is locked"):
        raw.parse_facts("This account is locked.\n")
