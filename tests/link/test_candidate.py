"""Candidates: their arguments, their check data, and MetaSchedule's traces."""

import json

import numpy as np
import pytest
import tvm

from farm.backends import space
from farm.devices.local import local_class
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.ir.config import Config
from farm.link.candidate import build_candidate, sample_config
from farm.settings import Settings
from farm.toolchains import toolchain_for
from farm.verify.accuracy import KERNEL_LIMIT, relative_error
from farm.verify.cases import make_case, packed_inputs
from tests.support.kernels import host_machine
from tests.support.networks import save, small_cnn


def kernels_of(path):
    return list(lower(load_model(str(path))).kernels.values())


def prepared(kernel, config, path):
    """The candidate's function, its arguments filled with a case, and what to expect."""
    target = local_class().target
    candidate = build_candidate(kernel, config, target, 2)
    path.with_suffix(".o").write_bytes(candidate.code)
    toolchain_for(target, Settings()).link([path.with_suffix(".o")], path.with_suffix(".so"))
    case = make_case(kernel, packed_inputs(kernel.task, config, host_machine(2)))
    tensors = []
    for argument, contents in zip(candidate.arguments, case.contents, strict=True):
        array = np.zeros(argument.shape, argument.dtype)
        if contents is not None:
            array.reshape(-1)[: contents.size] = contents.ravel()
        tensors.append(tvm.runtime.tensor(array))
    return tvm.runtime.load_module(str(path.with_suffix(".so")))["kernel"], tensors, case.expected


def error_of(function, tensors, expected):
    function(*tensors)
    pairs = zip(tensors, expected, strict=True)
    return max(relative_error(tensor.numpy(), e) for tensor, e in pairs if e is not None)


def test_candidates_give_their_cases_answer(tmp_path):
    for kernel in kernels_of(small_cnn("small.onnx")):
        config = space.default_config(kernel.task, host_machine(2))
        assert error_of(*prepared(kernel, config, tmp_path / kernel.task.id)) < KERNEL_LIMIT


def test_each_call_reads_other_weights_until_the_ring_wraps(tmp_path):
    kernel = kernels_of(small_cnn("small.onnx"))[-1]
    config = space.default_config(kernel.task, host_machine(2))
    function, tensors, expected = prepared(kernel, config, tmp_path / "matmul")
    assert error_of(function, tensors, expected) < KERNEL_LIMIT
    assert error_of(function, tensors, expected) > 0.1
    tensors[-1].copyfrom(np.array([tensors[1].shape[0] - 16]))
    assert error_of(function, tensors, expected) < KERNEL_LIMIT


@pytest.mark.parametrize("node", ["LRN <size = 17>", "GlobalLpPool <p = 3>"])
def test_imported_nodes_run_by_default_and_by_sampled_traces(tmp_path, node):
    (kernel,) = kernels_of(
        save("one.onnx", f"one (float[2,12,8,20] x) => (y) {{ y = {node} (x) }}")
    )
    sampled = {sample_config(kernel, local_class().target, 2, seed) for seed in range(4)}
    assert len(sampled) > 1
    for number, config in enumerate([space.default_config(kernel.task, host_machine(2)), *sampled]):
        stored = Config.from_json(json.loads(config.text))
        assert error_of(*prepared(kernel, stored, tmp_path / str(number))) < KERNEL_LIMIT


def test_a_config_of_another_template_is_refused():
    kernel = kernels_of(small_cnn("small.onnx"))[0]
    with pytest.raises(ValueError, match="doesn't suit"):
        build_candidate(kernel, Config.of("depthwise", 1, pixels=4), local_class().target, 1)
