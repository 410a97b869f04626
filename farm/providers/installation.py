"""Which ONNX Runtime a device class gets, and with which execution providers."""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.errors import DiskFull, FarmError, InputError
from farm.host import cache
from farm.ir.target import DeviceClass, Target
from farm.providers import packages
from farm.runtime import embedded
from farm.settings import Settings
from farm.settings.schema import OnnxRuntimeSettings
from farm.toolchains import Toolchain, toolchain_for
from farm.toolchains.elf import check_machine, cpu_family

CPU, XNNPACK, QNN, VITIS = "cpu", "xnnpack", "qnn", "vitis"
# ONNX Runtime's names for farm's. Any other is passed on as the settings have it.
NAMES = {CPU: "CPU", XNNPACK: "XNNPACK", "nnapi": "NNAPI", QNN: "QNN", VITIS: "VitisAI"}
QNN_PLUGIN = "libonnxruntime_providers_qnn.so"
_OF_AAR = (XNNPACK, "nnapi")
_MAIN = re.compile(r"libonnxruntime\.so(\.\d+)*")
_OWN_BUILD = "`onnxruntime` in the settings gives your own build: see docs/onnxruntime.md."


class Unavailable(FarmError):
    """The error for a class that has no ONNX Runtime, or lacks the provider that was asked for."""


@dataclass(frozen=True)
class Installation:
    """What a session needs to run a model in ONNX Runtime.

    `files` are uploaded into one folder. `library` is one of them, or else a path on the device.
    `providers` has each one's options from the settings.
    """

    target: Target
    adapter: Path
    library: Path | str
    files: tuple[Path, ...]
    providers: Mapping[str, Mapping[str, str]]

    def files_for(self, provider: str) -> list[Path]:
        """Qualcomm's take hundreds of megabytes, and only its provider needs them."""
        return [each for each in self.files if provider == QNN or not _is_qualcomms(each)]

    def is_emulating(self, provider: str) -> bool:
        """No x86-64 machine has a Hexagon, and there Qualcomm's library emulates one."""
        return provider == QNN and cpu_family(self.target) == "x86_64"


def installation(
    settings: Settings, key: str, device_class: DeviceClass, npu: str | None = None
) -> Installation:
    """Its providers are those of the settings or else of the makers' package, and the `npu`."""
    own, target = settings.onnxruntime.get(key) or OnnxRuntimeSettings(), device_class.target
    is_makers = not (own.library or own.on_device)
    listed = own.providers
    if listed is None:
        listed = {name: {} for name in _OF_AAR if target.is_android and is_makers}
    providers: dict[str, dict[str, str]] = {CPU: {}} | ({npu: {}} if npu else {})
    providers |= {_farms_name(name): options for name, options in listed.items()}
    try:
        if npu == VITIS and is_makers:
            raise FarmError(f"Only AMD's build has the Vitis AI provider. {_OWN_BUILD}")
        files = [each for path in own.files for each in packages.of_path(path, cpu_family(target))]
        if QNN in providers and is_makers and not any(map(_is_qualcomms, files)):
            files += _qualcomms(target)
        files = (_makers(target) if is_makers else _own(own, target)) + files
        library = own.on_device or _main_library(files, own.library, target)
        adapter = _adapter(toolchain_for(target, settings, key))
    except DiskFull:
        raise
    except FarmError as error:
        wanted = f"ONNX Runtime with {npu}" if npu else "ONNX Runtime"
        raise Unavailable(f"There is no {wanted} for {key} ({device_class.id}). {error}") from None
    return Installation(target, adapter, library, tuple(files), providers)


def _farms_name(name: str) -> str:
    """Also for a name as ONNX Runtime's manual has it, like QNNExecutionProvider."""
    name = name.removesuffix("ExecutionProvider")
    known = (ours for ours, theirs in NAMES.items() if name.lower() in (ours, theirs.lower()))
    return next(known, name)


def _is_qualcomms(file: Path) -> bool:
    return file.name.startswith(("libQnn", "libHtp", QNN_PLUGIN))


def _own(own: OnnxRuntimeSettings, target: Target) -> list[Path]:
    return packages.of_path(own.library, cpu_family(target)) if own.library else []


def _makers(target: Target) -> list[Path]:
    if target.is_android:
        return packages.of_maven(cpu_family(target))
    return _of_package("onnxruntime", target)


def _qualcomms(target: Target) -> list[Path]:
    if target.is_android:
        raise FarmError(f"The AAR on Maven lacks Qualcomm's provider. {_OWN_BUILD}")
    if not packages.installed("onnxruntime_qnn"):  # Nothing under that licence is fetched unasked.
        raise FarmError(
            "Qualcomm's libraries are an extra. Run `pip install \".[qnn]\"` in farm's folder."
        )
    return _of_package("onnxruntime_qnn", target)


def _of_package(name: str, target: Target) -> list[Path]:
    """A device like this machine gets the package that is installed here, with no download."""
    family = cpu_family(target)
    if family == platform.machine() and (files := packages.installed(name)):
        return files
    if wheel := packages.WHEELS.get((name, family)):
        return packages.of_wheel(wheel)
    raise FarmError(f"farm has no package of {name} for {family} Linux. {_OWN_BUILD}")


def _main_library(files: Sequence[Path], given: Path | None, target: Target) -> Path:
    found = next((each for each in files if each == given or _MAIN.fullmatch(each.name)), None)
    if found is None:
        raise InputError(f"{given or 'Its package'} holds no libonnxruntime.so. {_OWN_BUILD}")
    check_machine(found, target, "`library` under `onnxruntime` in the settings")
    return found


def _adapter(toolchain: Toolchain) -> Path:
    folder = Path(__file__).parent

    def link(library: Path) -> None:
        compiled = library.with_suffix(".o")
        flags = f"-I{embedded.FOLDER}", *embedded.ffi_headers()
        toolchain.compile_c(folder / "adapter.c", compiled, *flags)
        toolchain.link_library([compiled], library, ["__tvm_ffi_farm_*"])

    return cache.cached_file(embedded.cache_folder(toolchain, folder) / "adapter.so", link)
