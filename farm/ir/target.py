"""What code is compiled for, and which devices' timings can be compared."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, get_args

# As stored records, settings and options have them. Every device has the first.
BackendName = Literal["cpu", "opencl"]
BACKEND_NAMES: tuple[BackendName, ...] = get_args(BackendName)
DEFAULT_BACKEND = BACKEND_NAMES[0]
PROCESSORS = dict[str, str](zip(BACKEND_NAMES, ("CPU", "GPU"), strict=True))  # as messages say
ANDROID_ABIS = {"aarch64": "arm64-v8a", "armv7": "armeabi-v7a", "x86_64": "x86_64", "i686": "x86"}

# SME2, and its streaming vector length in bits. The second is farm's own, and unknown to LLVM.
_MATRIX_UNIT = re.compile(r"\+sme2|\+svl(128|256|512|1024|2048)")
_USUAL_MATRIX_BITS = 512


@dataclass(frozen=True)
class Gpu:
    """An OpenCL device, as its driver describes it. The defaults suit any phone's.

    `group` is the most work items in a group, and `image_pixels` the most in an image that views a
    buffer. `half` says that it computes in float16.
    """

    name: str = ""
    version: str = ""
    driver: str = ""
    units: int = 2
    group: int = 32
    local_bytes: int = 16384
    buffer_bytes: int = 2**27
    image_pixels: int = 0
    half: bool = False
    is_cpu: bool = False

    @property
    def model(self) -> str:
        """Every Adreno has the same name, and its number in its version."""
        adreno = re.search(r"Adreno\S* \w+", self.version)
        return adreno[0] if adreno else self.name

    @property
    def release(self) -> str:
        """Of its driver. Every Mali's calls itself "3.0" or the like, and has that in `version`."""
        mali = re.search(r" v\d+\.(\w+p\d+)", self.version)
        return mali[1] if mali else self.driver

    @property
    def description(self) -> str:
        place = "OpenCL on the CPU, " * self.is_cpu
        return f"{self.model} ({place}driver {self.release})" if self.name else "any GPU"


@dataclass(frozen=True)
class Target:
    """An LLVM target. `mattr` states what the CPU has and what it lacks: "+neon", "-sve".

    With a `gpu`, the CPU only computes what that can't.
    """

    mtriple: str
    mcpu: str = "generic"
    mattr: tuple[str, ...] = ()
    gpu: Gpu | None = None

    @property
    def backend(self) -> str:
        return "opencl" if self.gpu else "cpu"

    def with_cpu_of(self, other: "Target") -> "Target":
        return replace(other, gpu=self.gpu)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def architecture(self) -> str:
        return self.mtriple.partition("-")[0]

    @property
    def is_android(self) -> bool:
        return "android" in self.mtriple

    @property
    def matrix_bytes(self) -> int:
        """Of a vector of SME2's matrix unit, or 0. A CPU's name never implies the unit."""
        if self.architecture != "aarch64" or "+sme2" not in self.mattr or "-sme2" in self.mattr:
            return 0
        stated = [found[1] for found in map(_MATRIX_UNIT.fullmatch, self.mattr) if found]
        return int(next(filter(None, reversed(stated)), _USUAL_MATRIX_BITS)) // 8

    def without_matrix_unit(self) -> "Target":
        return replace(self, mattr=tuple(f for f in self.mattr if not _MATRIX_UNIT.fullmatch(f)))

    def for_tvm(self, threads: int) -> dict[str, object]:
        target: dict[str, object] = {
            "kind": "llvm",
            "mtriple": self.mtriple,
            "mcpu": self.mcpu,
            "num-cores": threads,
        }
        # Only farm's own assembly uses the matrix unit.
        if features := self.without_matrix_unit().mattr:
            target["mattr"] = list(features)
        if self.architecture.startswith("armv7"):
            target["mfloat-abi"] = "hard" if self.mtriple.endswith("hf") else "soft"
        return target


@dataclass(frozen=True)
class DeviceClass:
    """Devices whose timings can be compared.

    The id comes from `facts` alone, which are raw and stable, so that a better probe may change
    `target` or `threads` without orphaning records.
    """

    id: str
    description: str
    target: Target
    threads: int
    emulated: bool = False
    facts: Mapping[str, str] = field(default_factory=dict, hash=False)
