"""One process's way to its first answer. Its arguments are RUNTIME FILE DATA THREADS.

It prints the seconds and the peak bytes as JSON, and saves the outputs in DATA/answer.npz. Both
figures start once the runtime is imported and the inputs are read.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Answer = Callable[[Path, dict[str, Any]], Sequence[Any]]


def stock_tvm(threads: int) -> Answer:
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import tvm
    from tvm import relax

    def answer(path: Path, inputs: dict[str, Any]) -> Sequence[Any]:
        main = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]
        result = main(*map(tvm.runtime.tensor, inputs.values()))
        return [result.numpy()] if hasattr(result, "numpy") else [r.numpy() for r in result]

    return answer


def c_interface(threads: int) -> Answer:
    import ctypes

    from farm.runtime.c_interface import Tensor, check, open_library

    def answer(path: Path, inputs: dict[str, Any]) -> Sequence[Any]:
        library, model = open_library(path), ctypes.c_void_p()
        check(library, library.farm_open(threads, ctypes.byref(model)))
        info = library.farm_info().contents
        specs = [tensor.spec for tensor in info.signatures[0].outputs[: info.output_count]]
        outputs = [np.empty(spec.shape, spec.dtype) for spec in specs]
        given = (Tensor * len(inputs))(*map(Tensor.over, inputs.values()))
        wanted = (Tensor * len(outputs))(*map(Tensor.over, outputs))
        check(library, library.farm_run(model, given, len(given), wanted, len(wanted)))
        return outputs

    return answer


def onnx_runtime(threads: int) -> Answer:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3

    def answer(path: Path, inputs: dict[str, Any]) -> Sequence[Any]:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return list(session.run(None, inputs))

    return answer


RUNTIMES = {"stock TVM": stock_tvm, "C": c_interface, "ONNX Runtime": onnx_runtime}


def _resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def _measure(runtime: str, file: str, data: str, threads: str) -> None:
    answer, inputs = RUNTIMES[runtime](int(threads)), dict(np.load(Path(data, "inputs.npz")))
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    idle, start = _resident_bytes("VmRSS"), time.perf_counter()
    outputs = answer(Path(file), inputs)
    print(json.dumps([time.perf_counter() - start, _resident_bytes("VmHWM") - idle]))
    np.savez(Path(data, "answer.npz"), *outputs)


if __name__ == "__main__":
    _measure(*sys.argv[1:])
