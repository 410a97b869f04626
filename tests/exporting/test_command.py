import json
from pathlib import Path

import pytest

import farm
from farm.precision import simulation
from farm.precision.folders import read_samples
from farm.verify.quantisation_error import quantisation_error
from tests.support.exporting import on_cpu, uneven_cnn
from tests.support.precision import save_samples


@pytest.fixture
def net():
    save_samples(Path("samples"), (3, 14, 14), count=32)
    return uneven_cnn("net.onnx")


def test_the_command_writes_the_file_that_it_describes(cli, net, models):
    done = cli("export", net, "--for", "QNN", "--calibrate", "samples", "-o", "a/b.onnx", "--json")
    result, data = json.loads(done.stdout), Path("a/b.onnx").read_bytes()
    assert (result["target"], result["path"], result["file_bytes"]) == (
        "qnn",
        "a/b.onnx",
        len(data),
    )
    assert (result["precision"], result["tolerance"], result["judged_samples"]) == (
        "int8",
        0.05,
        16,
    )
    model = models("uneven")
    judging = list(read_samples(Path("samples"), model, (), farm.Preprocessing()).judging.values())
    error = quantisation_error(on_cpu(data, judging), simulation.answers_of(model, judging))
    assert error == pytest.approx(result["noise"])
    assert (
        farm.export(net, "again.onnx", target="qnn", calibrate="samples").path.read_bytes() == data
    )


def test_the_vitis_form_says_that_it_has_met_no_accelerator(cli, net):
    flags = "--for", "vitis", "--calibrate", "samples", "--tolerance", 0.3
    done = cli("export", net, *flags, "-o", "out.onnx")
    assert "100.0% in int8" in done.stdout
    assert "no real accelerator" in done.stderr


def test_a_file_that_stays_in_float_says_so(net):
    result = farm.export(net, "out.onnx", target="onnxruntime", calibrate="samples", tolerance=1e-4)
    assert (result.precision, result.work_shares) == ("float32", {"float32": 1})
    assert "No layer could be quantised" in result.notices[0]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"target": "npu"}, "--for is one of qnn, vitis, onnxruntime"),
        ({"calibrate": None}, "Add --calibrate"),
        ({"calibrate": "missing"}, "Can't read the folder missing"),
        ({"tolerance": -1}, "--tolerance must be"),
        ({"precision": "float16"}, "Leave out --precision"),
        ({"output": "samples"}, "is a folder"),
        ({"output": "./net.onnx"}, "would replace the model itself"),
    ],
)
def test_mistakes_are_named_and_nothing_is_lost(net, changed, message):
    before = net.read_bytes()
    given = {"output": "out.onnx", "target": "qnn", "calibrate": "samples"}
    with pytest.raises(farm.InputError, match=message):
        farm.export(net, **given | changed)
    assert net.read_bytes() == before
    assert not Path("out.onnx").exists()
