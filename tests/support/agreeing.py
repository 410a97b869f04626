"""Compiles a model written as text, and compares it with ONNX Runtime on a test's own inputs."""

import numpy as np
import onnx
import onnxruntime

from farm.frontend.import_check import check_import
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from tests.support.kernels import compiled


def parsed(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    return onnx.parser.parse_model(f"{header} {text}")


def noise(proto, seed, **given):
    """Normal noise for the inputs that aren't given."""
    random, feed = np.random.default_rng(seed), {}
    for value in proto.graph.input:
        tensor = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        drawn = random.standard_normal([axis.dim_value for axis in tensor.shape.dim])
        feed[value.name] = np.asarray(given.get(value.name, drawn), dtype)
    return feed


def built(proto, sample=None, threads=2):
    model = load_model(proto, inputs=sample)
    program = lower(model)
    check_import(model, program)
    return compiled(model, program, threads)


def assert_agrees(proto, feeds, sample=None):
    """Gives ONNX Runtime's answers."""
    run, options = built(proto, sample), onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session, answers = onnxruntime.InferenceSession(proto.SerializeToString(), options), []
    for feed in feeds:
        answers.append(session.run(None, feed))
        for actual, expected in zip(run(*feed.values()), answers[-1], strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)
    return answers
