"""New weights take the plan and the precisions of a tuned model with the same tasks."""

from dataclasses import replace

import numpy as np
import pytest

from farm.backends import space
from farm.devices.local import local_class
from farm.frontend.lowering import lower
from farm.planning import loading
from farm.planning.options import DEFAULTS
from farm.precision import mixing
from farm.precision.recipe import Form, Recipe
from farm.records import Selection
from farm.store.database import open_store
from tests.support import networks
from tests.support.precision import save_samples

TEXT = """g (float[4,64] x) => (y) {
    p = MatMul (x, w1)  [gate] q = Sigmoid (p)  y = MatMul (q, w2) }"""
APART = {"tail of gate": "apart"}


def save(name, seed, width=512, outlier=1):
    random = np.random.default_rng(seed)
    w1, w2 = (random.normal(0, 0.125, shape).astype("f") for shape in ((64, width), (width, 16)))
    w1[0] *= outlier
    return networks.save(name, TEXT, {"w1": w1, "w2": w2})


def spec_of(file, **options):
    with open_store() as store:
        return loading.make_specs(store, file, DEFAULTS | options, "local", [local_class()], 1)[0][
            0
        ]


def select(model, spec, choices=APART, mix=None):
    """Stores a selection whose configs are not the defaults."""
    kernels = lower(model, spec.machine, choices).kernels
    configs = {name: list(space.configs(k.task, spec.machine))[-1] for name, k in kernels.items()}
    found = Selection(model.identity, spec.scope, configs, 1, 2, 0, "d", choices=choices, mix=mix)
    with open_store() as store:
        store.add(found)
    return configs


def test_new_weights_inherit_the_plan_until_they_have_their_own():
    old, wider = spec_of(save("old.onnx", 0)), spec_of(save("wider.onnx", 0, width=480))
    configs = select(old.model, old)
    assert spec_of("wider.onnx").program.choices == wider.program.choices != APART
    select(wider.model, wider, choices={})

    new = spec_of(save("new.onnx", 1))
    assert (new.program.choices, new.configs, new.notices) == (APART, configs, ())
    assert new.selection is None and configs != new.defaults

    own = select(new.model, new, choices={})
    assert spec_of("new.onnx").configs == own != configs


@pytest.mark.parametrize(("outlier", "inherits"), [(1, True), (1e3, False)])
def test_they_inherit_precisions_that_are_within_the_tolerance(tmp_path, outlier, inherits):
    samples = save_samples(tmp_path / "samples", (4, 64), 8)
    for file in samples.iterdir():  # The outlier then only coarsens the other weights.
        np.save(file, np.load(file) * np.float32([1e-3, *[1] * 63]))
    int8 = {"precision": "int8", "calibrate": samples}
    ((_, mixer),) = loading.load_each_shape(save("old.onnx", 0), DEFAULTS | int8)
    forms, study = {"p": Form.WEIGHTS8}, mixer.study()
    mix, model = mixing.judged_mix(study, study.recipe(forms), 0.05)
    configs = select(model, spec_of("old.onnx"), mix=replace(mix, samples="others"))

    new = spec_of(save("new.onnx", 1, outlier=outlier), **int8)
    assert (Recipe.from_text(new.mix.recipe).forms == forms) == inherits and new.mix.noise <= 0.05
    assert not inherits or (new.configs, new.program.choices) == (configs, APART)
