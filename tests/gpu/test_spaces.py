"""What is offered for a GPU. The devices here are descriptions, and nothing runs."""

import random
from dataclasses import replace

import numpy as np
import pytest

from farm.backends import BACKENDS, backend_for, machine_for, space
from farm.backends.opencl.driver import parse_gpu, with_gpu
from farm.devices.named_targets import named_class
from farm.errors import FarmError
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.ir.config import Config
from farm.ir.target import Gpu
from farm.ir.task import Operand
from farm.store.database import open_store
from tests.support import networks, tasks
from tests.support.gpu_kernels import TEMPLATES
from tests.support.kernels import task_of

OPENCL = BACKENDS["opencl"]
PHONE = named_class("android-arm64")
ADRENO = Gpu(
    "QUALCOMM Adreno(TM)", "OpenCL 2.0 Adreno(TM) 640", "E031", 2, 1024, 32768, 2**30, 2**27, True
)
MALI = Gpu("Mali-G610 r0p0", "OpenCL 3.0 v1.r32p1", "3.0", 4, 1024, 32768, 2**30, 65536, True)
SMALL = Gpu("tiny", group=8, local_bytes=1024, image_pixels=64)
PRINTED = (
    "noise\r\n@@name Mali-G610 r0p0\r\n@@version OpenCL 3.0 v1.r32p1\n@@driver 3.0\n@@units 4\n"
    "@@group 1024\n@@local_bytes 32768\n@@buffer_bytes 8000000000\n@@image_pixels 65536\n"
    "@@half 1\n@@is_cpu 0\n"
)


def machine(gpu):
    return machine_for(replace(PHONE.target, gpu=gpu), 1)


def conv(size, channels, window, dtype="float32"):
    image = Operand.dense((1, size, size, channels), dtype)
    weights = Operand.dense((channels, channels, window, window), dtype, constant=True)
    geometry = {"strides": (1, 1), "pads": (window // 2,) * 2, "groups": 1}
    return task_of("conv", [image, weights], image.shape, **geometry)


def test_defaults_follow_the_maker():
    adreno, mali = (space.default_config(conv(56, 64, 1), machine(gpu)) for gpu in (ADRENO, MALI))
    assert (adreno["image"], adreno["weights_image"], adreno["rows"], adreno["slices"]) == (
        1,
        1,
        4,
        2,
    )
    assert (mali["image"], mali["weights_image"], mali["local"]) == (0, 0, 0)
    assert not any(config["local"] for config in space.configs(conv(56, 64, 1), machine(MALI)))
    assert any(config["local"] for config in space.configs(conv(56, 64, 1), machine(ADRENO)))

    templates = [space.default_config(conv(56, 64, 3), machine(g)).template for g in (ADRENO, MALI)]
    assert templates == ["gpu_conv", "gpu_winograd"]
    assert space.default_config(conv(2, 16, 1), machine(MALI))["rows"] == 1


@pytest.mark.parametrize("gpu", [ADRENO, SMALL, Gpu()], ids=["adreno", "small", "any"])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_every_config_is_within_the_devices_limits(kind, gpu):
    draw = random.Random(kind)
    task, on = tasks.TASKS[kind](draw), machine(gpu)
    configs = space.configs(task, on)
    assert configs[0] == space.default_config(task, on)
    for config in (configs[0], *draw.choices(configs, k=8)):
        assert space.owner(config) is OPENCL and space.fits(task, config, on)
        for kernel in space.template_for(task, config, on).program(config).kernels:
            assert kernel.group[0] * kernel.group[1] * kernel.group[2] <= gpu.group
            assert all(m.size <= 4 * gpu.image_pixels for m in kernel.used if m.as_image)


def test_a_config_serves_only_its_own_back_end():
    task, cpu, gpu = conv(8, 16, 1), machine(None), machine(MALI)
    assert not space.fits(task, space.default_config(task, cpu), gpu)
    assert not space.fits(task, default := space.default_config(task, gpu), cpu)
    assert not space.fits(
        task, Config.of("gpu_conv", 1, **dict(default.knobs) | {"across": 1024}), gpu
    )


def test_what_a_gpu_cannot_hold_is_for_the_cpu():
    doubles = task_of("elementwise", [Operand.dense((8,), "float64")], (8,))
    for task in (doubles, conv(1024, 64, 1)):
        assert space.owner(space.default_config(task, machine(Gpu()))) is not OPENCL


def test_an_image_is_never_of_a_buffer_that_its_kernel_may_write():
    task = conv(8, 16, 1)
    whole = Operand((1, 8, 8, 16), (0, 256, 32, 1), 2048)
    task = replace(task, inputs=(whole, task.inputs[1]), windows=(replace(whole, offset=16),))
    assert not any(config["image"] for config in space.configs(task, machine(ADRENO)))


def test_an_operator_on_the_cpu_is_named_with_its_copies(tmp_path):
    text = (
        "m (float[4,25] x) => (float[4,25] y) { a = Relu (x) b = CumSum (a, axis) y = Softmax (b) }"
    )
    path = networks.save(tmp_path / "m.onnx", text, {"axis": np.array(1)})
    program = lower(load_model(str(path)), machine(MALI))
    owners = [backend_for(call.task, machine(MALI)).name for call in program.calls]
    assert owners == ["opencl", "cpu", "opencl"]
    (notice,) = OPENCL.notices(program, machine(MALI))
    assert notice.startswith("cumulative 4x25 (") and "800 bytes" in notice and "2 times" in notice


def test_records_belong_to_the_gpu_and_its_driver():
    assert parse_gpu(PRINTED) == MALI
    gpus = (
        MALI,
        replace(MALI, driver="3.1"),
        ADRENO,
        replace(ADRENO, version="OpenCL 2.0 Adreno(TM) 650"),
    )
    assert len({with_gpu(PHONE, gpu).id for gpu in gpus} | {PHONE.id}) == 5
    assert with_gpu(PHONE, replace(MALI, buffer_bytes=1)).id == with_gpu(PHONE, MALI).id
    assert with_gpu(PHONE, ADRENO).description == "Adreno(TM) 640 (driver E031)"
    with open_store() as store:
        store.save_class(with_gpu(PHONE, MALI), "android")
        assert store.classes("android") == [with_gpu(PHONE, MALI)]


@pytest.mark.parametrize(
    ("printed", "cause"),
    [
        ("Segmentation fault", "crashed or hung"),
        (PRINTED.replace("@@group 1024", "@@group 0"), "doesn't tell"),
        ("\n@@absent No OpenCL driver was found.\n", "No OpenCL driver"),
    ],
)
def test_a_driver_that_tells_nothing_is_explained(printed, cause):
    with pytest.raises(FarmError, match=cause):
        parse_gpu(printed)
