"""Reads the flags that describe a model's inputs."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.errors import InputError


def parse_shapes(flags: list[str] | None) -> dict[str, list[tuple[int, ...]]]:
    """From flags such as "data=1x3x224x224". An input may have several."""
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for flag in flags or ():
        name, _, text = (part.strip() for part in flag.rpartition("="))
        sizes = [size.strip() for size in re.split("[xX,\N{MULTIPLICATION SIGN}]", text)]
        if not name or not all(re.fullmatch("0*[1-9][0-9]{0,17}", size) for size in sizes):
            raise InputError(
                f"--shape takes an input's name and its sizes, each 1 or more, such as "
                f"data=1x3x224x224, not {flag!r}."
            )
        shapes.setdefault(name, []).append(tuple(map(int, sizes)))
    return shapes


def parse_numbers(flag: str, text: str) -> tuple[float, ...]:
    """From "0.5,0.4,0.3", which may be in brackets as it stands in a training script."""
    parts = re.split(r"\s*,\s*|\s+", text.strip("[]() \t,"))
    return tuple(parse_number(flag, part) for part in parts)


def parse_number(flag: str, text: str) -> float:
    """From "0.5" or "1/255"."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{flag} has {text!r}, which is not a number like 0.5 or 1/255.") from None


def read_inputs(flags: list[str] | None) -> dict[str, NDArray[Any]]:
    """From "name=file.npy", "file.npz" or, for a model's only input, "file.npy" (named "")."""
    inputs: dict[str, NDArray[Any]] = {}
    for flag in flags or ():
        named = "=" in flag and not Path(flag).is_file()
        name, _, file = flag.partition("=") if named else ("", "", flag)
        for found, array in _read_arrays(Path(file).expanduser(), name.strip()).items():
            if found in inputs:
                raise InputError(
                    f"--input gives {found or 'an unnamed input'} twice. "
                    "Give each input once, as NAME=FILE.npy."
                )
            inputs[found] = array
    return inputs


def _read_arrays(path: Path, name: str) -> dict[str, NDArray[Any]]:
    try:
        # Mapped, so that a file of the wrong size is refused before it is read.
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {name: loaded}
        with loaded:
            if len(loaded.files) == 1 and (name or loaded.files == ["arr_0"]):
                return {name: loaded[loaded.files[0]]}
            if name and name not in loaded.files:
                raise InputError(f"{path} has no array {name!r}, only: {', '.join(loaded.files)}.")
            return {key: loaded[key] for key in ([name] if name else loaded.files)}
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror or error}. Check --input.") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{path} is not a complete .npy or .npz file of numbers. Save it with numpy.save."
        ) from None
