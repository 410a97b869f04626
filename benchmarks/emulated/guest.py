"""Runs in an aarch64 Python under QEMU: PEER PRECISION FILE INPUTS.npz OUTPUTS.npz ANSWERS.npz.

After a pass to warm up, it marks a second one for blocks.c. Like farm's count, that leaves out the
copying of inputs and outputs as far as the peer allows.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Inputs = Mapping[str, Any]
# One function runs a pass, and the other reads its answers.
Loaded = tuple[Callable[[], Any], Callable[[Any], Sequence[Any]]]


def onnxruntime(path: str, inputs: Inputs, outputs: list[str], is_half: bool) -> Loaded:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(outputs, inputs), list


def mnn(path: str, inputs: Inputs, outputs: list[str], is_half: bool) -> Loaded:
    import MNN

    settings = {"backend": "CPU", "numThread": 1, "precision": "low" if is_half else "high"}
    manager = MNN.nn.create_runtime_manager((settings,))
    network = MNN.nn.load_module_from_file(
        path, list(inputs), outputs, runtime_manager=manager, shape_mutable=False
    )
    values = [
        MNN.expr.const(array, array.shape, MNN.expr.NCHW, MNN.expr.float)
        if array.dtype == np.float32
        else MNN.expr.const(array.astype(np.int32), array.shape, MNN.expr.NCHW, MNN.expr.int)
        for array in inputs.values()
    ]

    def read(results: Any, _keep_alive: object = manager) -> Sequence[Any]:
        return [MNN.expr.convert(result, MNN.expr.NCHW).read().copy() for result in results]

    return lambda: network.forward(values), read


def ncnn(path: str, inputs: Inputs, outputs: list[str], is_half: bool) -> Loaded:
    import ncnn

    network = ncnn.Net()
    options = network.opt
    options.num_threads = 1
    options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = is_half
    if network.load_param(path) or network.load_model(path.removesuffix("param") + "bin"):
        raise SystemExit("ncnn can't load it")
    (image,) = inputs.values()
    source = ncnn.Mat(image[0]).clone()

    def run() -> Any:
        with network.create_extractor() as extractor:
            extractor.input("in0", source)
            return [extractor.extract(f"out{number}") for number in range(len(outputs))]

    return run, lambda results: [np.array(result) for _, result in results]


def litert(path: str, inputs: Inputs, outputs: list[str], is_half: bool) -> Loaded:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    (image,), (source,) = inputs.values(), interpreter.get_input_details()
    interpreter.set_tensor(source["index"], image)
    sinks = [output["index"] for output in interpreter.get_output_details()]
    return interpreter.invoke, lambda _: [interpreter.get_tensor(index) for index in sinks]


if __name__ == "__main__":
    peer, precision, file, inputs, outputs, answers = sys.argv[1:]
    given, names = dict(np.load(inputs)), list(np.load(outputs))
    run, read = globals()[peer](file, given, names, precision == "float16")
    run()
    os.getppid()
    results = run()
    os.getppid()
    np.savez(answers, *read(results))
    os._exit(0)
