"""How TVM's RPC writes values: src/runtime/rpc/minrpc/rpc_reference.h in the TVM wheel."""

import math
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from farm.ir.dtype import DType

MAGIC = 0xFF271
PROTOCOL_VERSION = b"0.8.0"


class Code(IntEnum):
    """What a packet asks or answers."""

    SHUTDOWN = 1
    INIT_SERVER = 2
    CALL = 3
    RETURN = 4
    EXCEPTION = 5
    COPY_FROM_REMOTE = 6
    COPY_TO_REMOTE = 7
    COPY_ACK = 8
    GET_GLOBAL_FUNCTION = 9
    ALLOCATE = 13
    FREE = 14
    COPY_AMONG_REMOTE = 16


class Kind(IntEnum):
    """A value's type: TVMFFITypeIndex in tvm/ffi/c_api.h."""

    NONE = 0
    INT = 1
    BOOL = 2
    FLOAT = 3
    POINTER = 4
    DTYPE = 5
    DEVICE = 6
    TENSOR = 7
    RAW_STRING = 8
    BYTE_ARRAY = 9
    SMALL_STRING = 11
    STRING = 65
    FUNCTION = 68
    MODULE = 73


@dataclass(frozen=True)
class Handle:
    """An address in the server, and what lies there."""

    address: int
    kind: int = Kind.POINTER


@dataclass(frozen=True)
class Tensor:
    """A dense array in the server's memory, `offset` bytes past `address`."""

    address: int
    shape: tuple[int, ...]
    dtype: str
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Encoded:
    """A value that is already in its wire form."""

    data: bytes


Value = bool | int | float | str | bytes | Handle | Tensor | Encoded | None

CPU_TYPE = 1
CPU = Encoded(struct.pack("<iii", Kind.DEVICE, CPU_TYPE, 0))
BYTE = Encoded(struct.pack("<iBBHi", Kind.DTYPE, *divmod(DType.named("uint8").code, 256), 1, 0))


def sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def encode(*values: Value) -> bytes:
    return struct.pack("<i", len(values)) + b"".join(map(_encode_value, values))


def bytes_to_follow(size: int) -> Encoded:
    """The head of a last argument of `size` bytes, which the caller streams behind it."""
    return Encoded(struct.pack("<iQ", Kind.BYTE_ARRAY, size))


def encode_tensor(tensor: Tensor) -> bytes:
    element, rank = (*divmod(DType.named(tensor.dtype).code, 256), 1), len(tensor.shape)
    fields = (tensor.address, CPU_TYPE, 0, rank, *element, *tensor.shape, tensor.offset)
    return struct.pack(f"<QiiiBBH{rank}qQ", *fields)


def _encode_value(value: Value) -> bytes:
    match value:
        case None:
            return struct.pack("<i", Kind.NONE)
        case bool():
            return struct.pack("<iq", Kind.BOOL, value)
        case int():
            return struct.pack("<iq", Kind.INT, value)
        case float():
            return struct.pack("<id", Kind.FLOAT, value)
        case str():
            return struct.pack("<i", Kind.RAW_STRING) + sized(value.encode())
        case bytes():
            return bytes_to_follow(len(value)).data + value
        case Handle():
            return struct.pack("<iQ", value.kind, value.address)
        case Tensor():
            return struct.pack("<i", Kind.TENSOR) + encode_tensor(value)
        case Encoded():
            return value.data


def decode(payload: bytes) -> list[Any]:
    """The values of a reply. Raises ValueError if it is malformed."""
    reader = _Reader(payload)
    try:
        return [reader.value() for _ in range(reader.one("i"))]
    except (struct.error, KeyError, TypeError) as error:
        raise ValueError(f"malformed reply ({error})") from error


class _Reader:
    def __init__(self, payload: bytes) -> None:
        self._payload = payload
        self._position = 0

    def take(self, layout: str) -> tuple[Any, ...]:
        fields = struct.unpack_from("<" + layout, self._payload, self._position)
        self._position += struct.calcsize("<" + layout)
        return fields

    def one(self, layout: str) -> Any:
        return self.take(layout)[0]

    def value(self) -> Any:
        match kind := self.one("i"):
            case Kind.NONE:
                return None
            case Kind.INT:
                return self.one("q")
            case Kind.BOOL:
                return bool(self.one("q"))
            case Kind.FLOAT:
                return self.one("d")
            case Kind.POINTER | Kind.FUNCTION | Kind.MODULE:
                return Handle(self.one("Q"), kind)
            case Kind.BYTE_ARRAY:
                return self._sized()
            case Kind.RAW_STRING:
                return self._sized().decode(errors="replace")
            case Kind.STRING | Kind.SMALL_STRING:
                self.take("I")  # Objects repeat their type.
                return self._sized().decode(errors="replace")
            case Kind.TENSOR:
                address, _, _, rank, code, bits, _ = self.take("QiiiBBH")
                dtype = DType.with_code(code << 8 | bits).name
                return Tensor(address, self.take(f"{rank}q"), dtype, self.one("Q"))
        raise ValueError(f"malformed reply (a value of type {kind})")

    def _sized(self) -> bytes:
        data: bytes = self.one(f"{self.one('Q')}s")
        return data
