"""The Arm cores that are emulated."""

from dataclasses import dataclass, replace

from farm.devices.targets import generic_target
from farm.ir.target import Target
from farm.measure.host_model import Emulator, emulators

_AARCH64, _ARMV7 = "aarch64-unknown-linux-gnu", "armv7-unknown-linux-gnueabihf"
_ARMV8_2 = "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"


@dataclass(frozen=True)
class Core:
    """`flags` and `part` are as /proc/cpuinfo has them. `model` is llvm-mca's, if it has one."""

    name: str
    triple: str
    mcpu: str
    flags: str
    part: int
    qemu: str
    model: str | None

    @property
    def target(self) -> Target:
        return replace(generic_target(self.triple, set(self.flags.split())), mcpu=self.mcpu)

    @property
    def emulator(self) -> Emulator:
        if not (installed := emulators(self.triple)):
            raise SystemExit(f"No QEMU for {self.triple}. scripts/install-test-packages has it.")
        return replace(installed[0], cpu=self.qemu)


# QEMU 7.2 has no A55, whose instructions are the A76's. LLVM times an A76 as if it were an A57,
# but the Neoverse N1 is the same core.
A55 = Core("a55", _AARCH64, "cortex-a55", _ARMV8_2, 0xD05, "cortex-a76", "cortex-a55")
A76 = Core("a76", _AARCH64, "cortex-a76", _ARMV8_2, 0xD0B, "cortex-a76", "neoverse-n1")
A710 = Core(
    "a710",
    _AARCH64,
    "cortex-a710",
    f"{_ARMV8_2} asimdfhm i8mm bf16",
    0xD47,
    "max,sve=off,sme=off,pauth=off",  # as in a Snapdragon, which has no SVE
    "cortex-a710",
)
ARMV7 = Core("armv7", _ARMV7, "cortex-a7", "neon vfpv4 idiva", 0xC07, "cortex-a7", None)
CORES = {core.name: core for core in (A76, A55, A710, ARMV7)}
