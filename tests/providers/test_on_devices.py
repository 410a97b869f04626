"""ONNX Runtime's C library, loaded by real servers behind the real tracker."""

import os
import platform
from pathlib import Path

import numpy as np
import onnx
import pytest

import farm
from benchmarks.ssh_server import SshServer
from farm.coordinator.client import connect
from farm.measure.race import Race
from farm.planning import contending, onnx_files
from farm.planning.contenders import of_onnxruntime
from farm.planning.options import DEFAULTS
from farm.providers.installation import installation
from farm.settings import Settings, load_settings
from tests.support import farms, ndk, networks, onnxruntimes, web
from tests.support.phones import Lab
from tests.support.tools import require

# Its second output's size depends on the data.
MODEL = """g (float[N,4] x, int64[1] shift) => (float[N,4] y, int64[2,M] places) {
    y = MatMul (x, w)
    positive = Relu (y)
    found = NonZero (positive)
    places = Add (found, shift)
}"""
SMALL = "g (float[1,4] x) => (float[1,4] y) { y = MatMul (x, w) }"


@pytest.fixture(autouse=True)
def nothing_left():
    yield
    farms.assert_nothing_left()


def small_model():
    return networks.save("m.onnx", SMALL, {"w": (4, 4)})


class Desk:
    """A running farm of this machine, with a model and farm's own library of it."""

    def __init__(self, connected, source):
        self.farm, (self.model, _) = connected, contending.load(source, DEFAULTS)
        self.file = onnx_files.onnx_file(source, self.model, DEFAULTS)
        self.known, self.ours = contending.contender_for(
            connected, source, self.model, None, DEFAULTS, "local", None, 1
        )

    def theirs(self, threads=1, provider="cpu", file=None, **own):
        settings = Settings.model_validate({"onnxruntime": {"local": own}})
        runtime = installation(settings, "local", self.known)
        return of_onnxruntime(runtime, self.model, file or self.file, threads, provider)

    def race(self, **contenders):
        return Race(self.farm, "local", self.known, contenders)


def test_both_runtimes_are_checked_and_timed_in_turn(monkeypatch):
    monkeypatch.setattr(onnx_files, "_MOST_INLINE_BYTES", 0)
    source = networks.save("m.onnx", MODEL.replace(",4]", ",32]"), {"w": np.eye(32, dtype="f")})
    with connect(load_settings()) as connected:
        desk = Desk(connected, source)
        assert desk.file.with_suffix(".farm-data").exists()
        with desk.race(ours=desk.ours, one=desk.theirs(), two=desk.theirs(2)) as race:
            timed = race.time(runs=3)
            x = np.arange(32, dtype="f")[None] - 29
            y, places = race.require("two").remote.run([x, np.array([5])])
    assert (y.tolist(), places.tolist()) == (x.tolist(), [[5, 5], [35, 36]])
    assert {name: len(each) for name, each in timed.samples.items()} == dict.fromkeys(
        ("ours", "one", "two"), 3
    )
    assert all(latency.cpu_ms > 0 for latency in timed.latencies.values())
    # Each is charged for ONNX Runtime's library, though they end up sharing it.
    assert all(race.started[n].footprint.peak_memory_bytes > 8e6 for n in ("one", "two"))


@pytest.mark.slow
def test_a_contender_that_fails_is_named_and_the_others_go_on():
    record = Path("provider.txt").absolute()
    Path("damaged.onnx").write_bytes(b"\x08\x0a\x3a\x7f")
    with connect(load_settings()) as connected:
        desk = Desk(connected, small_model())
        assert desk.file == Path("m.onnx")
        vitis = {"provider": "vitis", "providers": {"vitis": {"config_file": "a.json"}}}
        cases = [
            (lambda: onnxruntimes.faulty(crashes_after=0), {}, "ONNX Runtime crashed or hung"),
            (lambda: onnxruntimes.faulty(crashes_after=20), {}, "ONNX Runtime crashed or hung"),
            (lambda: onnxruntimes.faulty(error=0.1), {}, "in ONNX Runtime, the model is off by"),
            (lambda: onnxruntimes.compiled("int other;"), {}, "is not ONNX Runtime's"),
            (onnxruntimes.too_old, {}, "and 1.12 is needed"),
            (lambda: None, {"on_device": "/absent.so"}, "can't be loaded: /absent.so"),
            (lambda: None, {"provider": "xnnpack"}, "XNNPACK is missing or can't start (this"),
            (lambda: None, {"file": Path("damaged.onnx")}, "Protobuf parsing failed"),
            (
                lambda: onnxruntimes.with_idle_provider(record),
                vitis,
                "took none of the file's nodes. Its log says: Failed to find an accelerator",
            ),
        ]
        for library, how, message in cases:
            with desk.race(theirs=desk.theirs(library=library(), **how), ours=desk.ours) as race:
                assert list(race.time(runs=30).latencies) == ["ours"]
            assert message in str(race.failures["theirs"])
    assert record.read_text() == "VitisAI config_file=a.json"


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_its_threads_have_a_core_each():
    cpus = sorted(os.sched_getaffinity(0))[:2]
    settings = load_settings(farms.write_settings(farms.HERE | {"cpus": cpus, "threads": 2}))
    with connect(settings) as connected:
        desk = Desk(connected, small_model())
        with desk.race(theirs=desk.theirs(2)):
            server = farms.processes_running("python_server", farms.farm_processes())[-1]
            pins = [os.sched_getaffinity(thread.id) for thread in server.threads()]
    # The caller, TVM's worker and ONNX Runtime's.
    assert pins == [{cpus[0]}, {cpus[1]}, {cpus[1]}]


def test_a_file_is_given_the_models_shapes_and_outputs():
    options = DEFAULTS | {"shapes": {"x": (3, 4)}, "outputs": ["positive"]}
    source = networks.save("m.onnx", MODEL, {"w": (4, 4)})
    model = contending.loading.load(source, options)
    graph = onnx.load(onnx_files.onnx_file(source, model, options)).graph
    assert [axis.dim_value for axis in graph.input[0].type.tensor_type.shape.dim] == [3, 4]
    assert [node.op_type for node in graph.node] == ["MatMul", "Relu"]


@pytest.mark.slow
def test_bench_goes_on_without_it_and_says_why():
    farms.write_settings(farms.HERE, onnxruntime={"local": {"library": "absent.so"}})
    timed = farm.bench(small_model(), runs=2)
    assert (timed.default.runs, timed.onnxruntime) == (2, None)
    assert any("There is no ONNX Runtime for local" in notice for notice in timed.notices)


def assert_is_timed():
    timed = farm.bench(small_model(), runs=2)
    assert timed.onnxruntime, timed.notices
    assert timed.onnxruntime.runs == 2


@pytest.mark.slow
@pytest.mark.timeout(2 * farms.COLD_BUILD_SECONDS)
def test_it_is_timed_over_ssh(tmp_path):
    server = SshServer(require("sshd"), tmp_path / "board")
    server.start()
    try:
        board = {"name": "pi", "key": "pi", "via": "ssh", "host": "board"}
        farms.write_settings(board | {"ssh_config": str(server.config)})
        assert_is_timed()
        farms.assert_nothing_left()
    finally:
        server.power_off()


@pytest.mark.slow
@pytest.mark.timeout(2 * farms.COLD_BUILD_SECONDS)
def test_it_is_timed_over_adb_from_the_aar(tmp_path, monkeypatch):
    abi = {"aarch64": "arm64-v8a"}.get(platform.machine(), platform.machine())
    lab = Lab(tmp_path / "lab")
    monkeypatch.setenv("PATH", f"{lab.bin}:{os.environ['PATH']}")
    try:
        phone = {"name": "phone", "key": "android", "via": "adb", "serial": lab.add_phone().serial}
        farms.write_settings(phone | {"threads": 1}, ndk=str(ndk.make_ndk(tmp_path / "ndk")))
        with web.serving(onnxruntimes.maven_files(abi)) as server:
            monkeypatch.setenv("FARM_MAVEN_URL", server.url)
            assert_is_timed()
        farms.assert_nothing_left()
    finally:
        lab.close()
