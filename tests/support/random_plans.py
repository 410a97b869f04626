"""Checks a random graph under a random plan, with every pass switched on for small tensors."""

import contextlib
import random
from unittest import mock

import pytest

from farm.backends import machine_for, space
from farm.backends.cpu import Cpu, finisher
from farm.devices.local import local_class
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.passes import assembly, attention, concats, integers, strips
from farm.verify.accuracy import check_sample, model_limit
from farm.verify.interpreter import run_program
from tests.support import graphs, quantised
from tests.support.kernels import compiled
from tests.support.networks import save

WAYS = ("interpreted", "compiled", "opencl")


def in_bytes(draw, text, weights):
    """With or without a scale for each channel, signed or not, and in 7 bits or 8."""
    kinds = quantised.QuantType.QUInt8, quantised.QuantType.QInt8
    activations = draw.choice(kinds)
    return quantised.static(
        text,
        weights,
        activation_type=activations,
        weight_type=draw.choice((activations, kinds[1])),
        per_channel=draw.random() < 0.7,
        reduce_range=draw.random() < 0.5,
    )


FORMS = {
    "float32": lambda draw, text, weights: save("random.onnx", text, weights),
    "int8": in_bytes,
    "float16": lambda draw, text, weights: quantised.half(text, weights),
}


@contextlib.contextmanager
def low_thresholds(draw):
    """Each size at which a pass or the arena does something else."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(concats, "_LEAST_WORTH_IT", 0)
        patch.setattr(strips, "_LARGE", 0)
        patch.setattr(strips, "_STRIP", draw.choice((1, 512, 2048)))
        patch.setattr(assembly, "_BEYOND_THE_CACHE", 0)
        patch.setattr(attention, "_MANY_SCORES", 0)
        patch.setattr(integers, "_LONGEST_BLOCK", 8)
        patch.setattr(Cpu, "longest_epilogue", draw.choice((4, Cpu.longest_epilogue)))
        patch.setattr(finisher, "_LEAST_WORTH_PREFETCHING", 0)
        yield


class RandomPlan(dict):
    """Wants most alternatives, whatever their names."""

    def __init__(self, draw):
        self._draw = draw

    def get(self, decision):
        return mock.ANY if self._draw.random() < 0.75 else None


def check_graph(seed, form, way="compiled"):
    """It is always interpreted, and a library has default or random configs. Gives the program."""
    draw = random.Random(seed)
    layers = draw.choice((graphs.LAYERS, graphs.JOINS)) + graphs.CONTROL_FLOW * (form == "float32")
    text, weights, shapes = graphs.random_graph(draw, layers)
    model = load_model(FORMS[form](draw, text, weights))
    assert [spec.shape for spec in model.outputs] == shapes
    target = local_class(backend="opencl" if way == "opencl" else "cpu").target
    machine = machine_for(target, draw.randint(1, 2))
    with low_thresholds(draw):
        program = lower(model, machine, RandomPlan(draw))
        outputs = run_program(program, model.sample_inputs)
        problem = check_sample(model.sample, outputs, model_limit(model)).problem
        assert problem is None, f"interpreted, it {problem}: {text}, {program.choices}"
        if way == "interpreted":
            return program
        configs = {
            task_id: draw.choice(space.configs(kernel.task, machine))
            for task_id, kernel in program.kernels.items()
            if draw.random() < 0.5
        }
        problem = compiled(model, program, machine.threads, configs, target).agreement().problem
    assert problem is None, f"{way}, it {problem}: {text}, {program.choices}, {configs}"
    return program
