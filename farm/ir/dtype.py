"""The data types. Graphs and stored tasks refer to one by its name."""

from dataclasses import dataclass
from typing import Literal

from farm.errors import InputError

_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}  # as DLPack numbers them


@dataclass(frozen=True)
class DType:
    """`name` is NumPy's and TVM's, `itemsize` is in bytes, and `onnx` is a TensorProto.DataType."""

    name: str
    kind: Literal["int", "uint", "float", "bool"]
    itemsize: int
    onnx: int
    c: str
    opencl: str

    @staticmethod
    def named(name: str) -> "DType":
        if name not in DTYPES:
            raise InputError(f"A library can't hold tensors of {name}.")
        return DTYPES[name]

    @staticmethod
    def with_code(code: int) -> "DType":
        return {each.code: each for each in DTYPES.values()}[code]

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @property
    def code(self) -> int:
        """Its FarmType in farm_api.h: DLPack's code for its kind, then a byte with its bits."""
        return _KIND_CODES[self.kind] << 8 | self.bits

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")


DTYPES = {
    each.name: each
    for each in (
        DType("uint8", "uint", 1, 2, "uint8_t", "uchar"),
        DType("int8", "int", 1, 3, "int8_t", "char"),
        DType("uint16", "uint", 2, 4, "uint16_t", "ushort"),
        DType("int16", "int", 2, 5, "int16_t", "short"),
        DType("uint32", "uint", 4, 12, "uint32_t", "uint"),
        DType("int32", "int", 4, 6, "int32_t", "int"),
        DType("uint64", "uint", 8, 13, "uint64_t", "ulong"),
        DType("int64", "int", 8, 7, "int64_t", "long"),
        DType("bool", "bool", 1, 9, "bool", "uchar"),
        DType("float16", "float", 2, 10, "_Float16", "half"),
        DType("float32", "float", 4, 1, "float", "float"),
        DType("float64", "float", 8, 11, "double", "double"),
    )
}
