"""Libraries that use SME2's matrix unit, under emulation."""

import os
import subprocess
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from farm.errors import FarmError
from farm.frontend.loading import load_model
from farm.ir.target import DeviceClass
from farm.link.features import needed_features
from farm.measure import host_model
from farm.measure.host_model import Emulator
from farm.planning.specs import builder_for, make_spec
from farm.runtime.embedded import HEADER
from farm.settings import Settings
from farm.shipping import codes, stand_ins
from farm.store.database import open_store
from tests.support import networks, sme

SUPPORT = Path(sme.__file__).parent


@pytest.fixture
def store():
    with open_store() as opened:
        yield opened


@pytest.fixture
def model():
    return load_model(str(networks.small_cnn("net.onnx")))


def spec_on_the_unit(store, model, target):
    spec = make_spec(store, model, "key", DeviceClass("new", "new", target, 1), None, None)
    return replace(spec, configs=sme.on_the_unit(spec.program, target, 1))


def test_an_aar_falls_back_to_its_classs_neon_before_the_baseline(store, model):
    spec = spec_on_the_unit(store, model, sme.target(triple="aarch64-unknown-linux-android"))
    kept = next(iter(spec.configs))
    spec = replace(spec, configs={**spec.configs, kept: spec.defaults[kept]})
    own, neon, baseline = codes.for_aar(store, [[spec]])
    assert (neon.label, baseline.label) == ("new without SME2 (cpu)", "the aarch64 baseline (cpu)")
    assert neon.shapes[0].configs == {kept: spec.defaults[kept]}
    needs = [{each.name for each in needed_features(code.target)} for code in (own, neon)]
    assert needs[0] - needs[1] == {"sme2"} and "i8mm" in needs[1]
    kernels = [{part.name for part in code.variants[0].parts()} for code in (own, neon)]
    assert len(kernels[0] - kernels[1]) == len(spec.configs) - 1


@pytest.mark.slow
def test_a_bundle_takes_the_unit_where_there_is_one(store, model, tmp_path, monkeypatch):
    spec = spec_on_the_unit(store, model, sme.target())
    with builder_for(spec, Settings()) as builder:
        library = codes.Library(codes.for_bundle(store, [spec]), builder, "net")
        path, toolchain = library.build(), builder.toolchain
        for name in ("run_library", "dormant_tiles"):
            toolchain.compile_c(SUPPORT / f"{name}.c", tmp_path / f"{name}.o", f"-I{HEADER.parent}")
        objects = [str(each) for each in tmp_path.glob("*.o")]
        toolchain.run([*toolchain.cxx, "-nostdlib++", *objects, "-ldl", "-o", "run"], 600)
        model.sample_inputs[0].tofile("x.bin")
        for cpu in (sme.cpu(512), sme.cpu(256), "max,sme=off"):
            command = [sme.qemu(), "-cpu", cpu, "-L", sme.ROOT, "./run", path, "x.bin", "y.bin"]
            said = subprocess.check_output(command, text=True, timeout=300)
            assert ("+sme2" in said) == ("ZA was saved" in said) == ("sme=off" not in cpu), said
            found = np.fromfile("y.bin", np.float32)
            np.testing.assert_allclose(found, model.reference_outputs[0].ravel(), atol=1e-5)

        # The build's check runs the code if QEMU is new enough, and otherwise stands in for it.
        folder = tmp_path / "bin"
        folder.mkdir()
        (folder / "qemu-aarch64").symlink_to(sme.qemu())
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        assert stand_ins.check(library, 0, uuid.uuid4().hex) == "qemu-aarch64 -cpu max"
        older = Emulator(spec.device_class.target.mtriple, sme.qemu(), sme.ROOT, "max,sme=off")
        monkeypatch.setattr(host_model, "emulators", lambda triple: [older])
        places = [stand_ins.check(library, number, uuid.uuid4().hex) for number in (0, 1)]
        assert places == ["the host, compiled for its CPU", older.name]


@pytest.mark.slow
def test_streaming_mode_is_not_taken_for_an_overflow_of_float16(store):
    text = """g (float[40,8] x) => (float16[40,8] y) {
        narrow = Cast <to = 10> (x)  y = MatMul (narrow, w)
    }"""
    model = load_model(networks.save("m.onnx", text, {"w": 4 * np.eye(8, dtype="f2")}))
    spec, ones = spec_on_the_unit(store, model, sme.target()), np.ones((40, 8), "f")
    assert spec.configs
    emulator = Emulator(sme.target().mtriple, sme.qemu(), sme.ROOT, sme.cpu(512))
    with builder_for(spec, Settings()) as builder:
        path = replace(spec, program=replace(spec.program, fails_on_overflow=True)).build(builder)
    with host_model.running(path, 1, 120, emulator=emulator) as run:
        np.testing.assert_array_equal(run([ones])[0], 4 * ones)
        with pytest.raises(FarmError, match="overflowed float16"):
            run([3e4 * ones])
