"""What TVM's importer made of one node, in a form that can travel to a build worker."""

import pickle
from dataclasses import dataclass

from farm.kernels.strides import Array
from farm.kernels.task import Shape


@dataclass(frozen=True)
class Source:
    """The function's `parameters` are the node's inputs, then `constants`, then the outputs.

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
    def from_bytes(data: bytes) -> "Source":
        source: Source = pickle.loads(data)
        return source
