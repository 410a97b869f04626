"""Which code goes into an AAR. Nothing is compiled."""

from dataclasses import replace

import pytest

from farm.api.building import merged_notices
from farm.backends import space
from farm.backends.opencl.driver import with_gpu
from farm.devices.named_targets import named_class
from farm.frontend.loading import load_model
from farm.ir.target import Gpu
from farm.planning.specs import make_spec
from farm.shipping import codes
from farm.store.database import open_store
from tests.support import networks
from tests.support.shipped import phone_class

TEXT = "g (float[n,32] x) => (float[n,16] y) { y = MatMul (x, w) }"
BASELINE = named_class("android-arm64")


def spec_of(device_class, rows=8):
    model = load_model(networks.save("m.onnx", TEXT, {"w": (32, 16)}), {"x": (rows, 32)})
    with open_store() as store:
        return make_spec(store, model, "android", device_class, None, None, untuned=True)


def variants_of(specs):
    by_class = {}
    for spec in specs:
        by_class.setdefault(spec.device_class.id, []).append(spec)
    with open_store() as store:
        held = codes.for_aar(store, list(by_class.values()))
    return [variant for code in held for variant in code.variants]


def other_configs(spec):
    kernels = spec.program.kernels
    return {each: space.configs(kernels[each].task, spec.machine)[1] for each in kernels}


@pytest.mark.parametrize("source", ["configs", "borrowed"])
def test_a_class_has_the_configs_of_its_own_library_and_the_baseline_has_defaults(source):
    spec = spec_of(phone_class("big", "cortex-a76", "41:d05,41:d0b", threads=3))
    configs = other_configs(spec)
    tuned, baseline = variants_of([replace(spec, **{source: configs})])
    assert (tuned.all_configs(), tuned.threads, tuned.cores) == (configs, 3, (0xD05, 0xD0B))
    assert (baseline.target, baseline.cores) == (BASELINE.target, ())
    assert baseline.all_configs() == replace(baseline, configs={}).all_configs()


def test_every_class_and_the_baseline_have_every_shape():
    classes = phone_class("a", "cortex-a55", "41:d05"), phone_class("b", "cortex-a76", "41:d0b")
    variants = variants_of([spec_of(each, rows) for each in classes for rows in (4, 8)])
    assert [(v.target.mcpu, v.program.inputs["x"].view.shape[0]) for v in variants] == [
        (mcpu, rows) for mcpu in ("cortex-a55", "cortex-a76", "generic") for rows in (4, 8)
    ]


def test_of_classes_that_look_alike_the_tuned_one_stays():
    first, second = (spec_of(phone_class(name, "cortex-a76", "41:d0b")) for name in "ab")
    configs = other_configs(second)
    kept, _ = variants_of([first, replace(second, configs=configs)])
    assert kept.all_configs() == configs


def test_the_baseline_is_not_held_twice():
    assert len(variants_of([spec_of(BASELINE)])) == 1


def test_a_gpu_falls_back_to_any_gpu_then_to_its_cpu_then_to_any_cpu():
    phone = with_gpu(phone_class("big", "cortex-a76", "41:d0b"), Gpu("Mali", group=64))
    found = [(v.target.mcpu, v.target.gpu, v.threads) for v in variants_of([spec_of(phone)])]
    assert found == [
        ("cortex-a76", phone.target.gpu, 1),
        ("generic", Gpu(), 1),
        ("cortex-a76", None, 4),
        ("generic", None, 4),
    ]


def test_beside_a_class_that_runs_on_its_cpu_there_is_no_baseline_for_any_gpu():
    phone = with_gpu(phone_class("big", "cortex-a76", "41:d0b"), Gpu("Mali", group=64))
    specs = spec_of(phone_class("small", "cortex-a55", "41:d05")), spec_of(phone)
    assert [(v.target.mcpu, v.target.gpu) for v in variants_of(specs)] == [
        ("cortex-a76", phone.target.gpu),
        ("cortex-a55", None),
        ("cortex-a76", None),
        ("generic", None),
    ]


def test_a_notice_names_its_classes_unless_it_is_of_all():
    notices = merged_notices({"a": ["Random.", "Unchecked."], "b": ["Random."]})
    assert notices == ("Random.", "For a: Unchecked.")
