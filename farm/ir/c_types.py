"""The limits and the types of a library's C interface, as farm_api.h has them."""

from farm.errors import InputError
from farm.host.lazy import np

MAX_RANK, MAX_THREADS = 32, 256
# The high byte of a FarmType, by NumPy's kind.
_KINDS = {"i": 0, "u": 1, "f": 2, "b": 6}


def type_code(dtype: str) -> int:
    described = np.dtype(dtype)
    if described.kind not in _KINDS:
        raise InputError(f"A library can't hold tensors of {dtype}.")
    return _KINDS[described.kind] << 8 | 8 * described.itemsize


def dtype_of(code: int) -> str:
    kind = next(kind for kind, high in _KINDS.items() if high == code >> 8)
    return str(np.dtype(f"{kind}{(code & 0xFF) // 8}").name)
