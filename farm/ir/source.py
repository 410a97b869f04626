"""What TVM's importer made of one node, in a form that can travel to a build worker."""

import pickle
from dataclasses import dataclass

from farm.ir.strides import Array
from farm.ir.task import Shape


@dataclass(frozen=True)
class ImportedFunction:
    """A TIR function as text. Its `parameters` are the node's inputs, `constants`, then outputs.

    `is_mended` says that farm has replaced TVM's own form of the operator.
    It is never stored: TVM's serialised functions don't survive from one release to the next.
    """

    onnx_model: bytes
    function: str
    parameters: tuple[tuple[Shape, str], ...]
    constants: tuple[Array, ...]
    is_mended: bool = False

    def to_bytes(self) -> bytes:
        return pickle.dumps(self)

    @staticmethod
    def from_bytes(data: bytes) -> "ImportedFunction":
        source: ImportedFunction = pickle.loads(data)
        return source
