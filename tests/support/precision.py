"""Small float models and samples for them."""

import numpy as np

from farm.precision.rewrite import rewritten
from farm.precision.samples import Samples
from farm.precision.study import Study
from tests.support import networks


def pooled_cnn(path):
    """Each kind of layer: convolutions, a depthwise one, a pool, a sum and two thin products."""
    text = """
    pooled (float[1,3,16,16] data) => (float[1,10] scores) {
        [stem] stem = Conv <pads = [1,1,1,1]> (data, w1, b1)
        active = Relu (stem)
        [pool] pool = MaxPool <kernel_shape = [2,2], strides = [2,2]> (active)
        [wide] wide = Conv (pool, w2)
        opened = Relu (wide)
        [depthwise] depthwise = Conv <pads = [1,1,1,1], group = 32> (opened, w3)
        [sum] sum = Add (depthwise, opened)
        flat = Flatten (sum)
        [hidden] hidden = MatMul (flat, w4)
        [head] scores = Gemm <transB = 1> (hidden, w5, b5)
    }"""
    weights = {"w1": (16, 3, 3, 3), "b1": (16,), "w2": (32, 16, 1, 1), "w3": (32, 1, 3, 3)}
    return networks.save(path, text, {**weights, "w4": (2048, 64), "w5": (10, 64), "b5": (10,)})


def feeds(model, count, seed=0):
    random = np.random.default_rng(seed)
    return [
        {spec.name: random.standard_normal(spec.shape, np.float32) for spec in model.inputs}
        for _ in range(count)
    ]


def samples_for(model, count=16):
    named = [(f"{number}.npy", feed) for number, feed in enumerate(feeds(model, count))]
    return Samples(dict(named[::2]), dict(named[1::2]), "digest")


def save_samples(folder, shape, count=16, seed=0):
    folder.mkdir(exist_ok=True)
    for number, array in enumerate(np.random.default_rng(seed).standard_normal((count, *shape))):
        np.save(folder / f"{number}.npy", array.astype(np.float32))
    return folder


def in_form(model, form):
    """With every layer that can take the form in it."""
    study = Study(model, "int8" if form.is_integer else "float16", samples_for(model, 4))
    forms = {layer.output: form for layer in study.layers if form in layer.forms}
    return rewritten(model, study.recipe(forms))
