import hashlib
from pathlib import Path

import numpy as np
import onnx
import pytest

from farm.errors import InputError
from farm.frontend.loading import load_model
from farm.sources import reading
from tests.support import networks


def with_external_data(folder, location=None, **entries):
    """A model whose weights are in model.data, and whose file may claim otherwise."""
    Path(folder).mkdir()
    path = networks.small_cnn(f"{folder}/model.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.data")
    model = onnx.load(path, load_external_data=False)
    claims = {"location": location or "model.data", **entries}
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = claims.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return str(path)


def refusal(source, **options):
    with pytest.raises(InputError) as raised:
        load_model(str(source), **options)
    return str(raised.value)


def test_the_digest_is_the_files_sha256_whatever_its_name():
    path = networks.small_cnn("a.onnx")
    first = load_model("a.onnx").identity
    assert first.digest == hashlib.sha256(path.read_bytes()).hexdigest()
    path.rename("B.ONNX")
    second = load_model("B.ONNX").identity
    assert (first, first.shapes, second.name) == (second, "data=1x3x24x24", "B")


def test_external_data_gives_the_same_answer_and_counts_in_the_digest():
    path = with_external_data("m")
    external, whole = load_model(path), load_model(str(networks.small_cnn("whole.onnx")))
    np.testing.assert_array_equal(external.reference_outputs[0], whole.reference_outputs[0])
    data = Path("m/model.data")
    data.write_bytes(bytes(4) + data.read_bytes()[4:])
    assert load_model(path).identity != external.identity


@pytest.mark.parametrize(
    "location", ["../outside.data", "sub/../../outside.data", "absolute", "link"]
)
def test_external_data_cannot_point_outside_the_folder(location):
    outside = Path("outside.data").absolute()
    path = with_external_data("m", str(outside) if location == "absolute" else location)
    Path("m/model.data").rename(outside)
    Path("m/link").symlink_to(outside)
    assert "outside the model's folder" in refusal(path)


def test_a_model_and_its_data_may_both_be_links_into_one_cache():
    with_external_data("blobs")
    Path("snapshot").mkdir()
    for name in ("model.onnx", "model.data"):
        Path("snapshot", name).symlink_to(f"../blobs/{name}")
    assert load_model("snapshot/model.onnx").outputs[0].shape == (1, 10)


def test_missing_or_short_external_data_is_named():
    path, data = with_external_data("m"), Path("m/model.data")
    data.write_bytes(data.read_bytes()[:-1])
    assert "model.data is truncated" in refusal(path)
    data.unlink()
    assert "model.data, which is missing" in refusal(path)
    assert "truncated" in refusal(with_external_data("negative", offset="-1"))
    assert "damaged" in refusal(with_external_data("short", length="6"))


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04" + bytes(99)])
def test_other_files_are_not_models(content):
    Path("m.onnx").write_bytes(content)
    assert "m.onnx is not an ONNX model" in refusal("m.onnx")


def test_a_file_cut_anywhere_is_refused():
    whole = networks.small_cnn("whole.onnx").read_bytes()
    for size in [*range(1, len(whole), 97), *range(len(whole) - 12, len(whole))]:
        Path("cut.onnx").write_bytes(whole[:size])
        assert "Export" in refusal("cut.onnx")


def test_a_git_lfs_pointer_is_recognised():
    Path("m.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    assert "git lfs pull" in refusal("m.onnx")


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("net.pt", "torch.onnx.export"),
        ("NET.PT2", "torch.onnx.export"),
        ("net-0000.params", "scripts/mxnet-to-onnx"),
        ("net-symbol.json", "scripts/mxnet-to-onnx"),
        ("missing.onnx", "There is no file missing.onnx"),
        ("resnet5", "Did you mean resnet50?"),
        (".", "is a folder"),
        ("s3://bucket/m.onnx", "hf://"),
        ("hf://owner/m.onnx", "hf://owner/repo/file.onnx"),
        ("hf://", "hf://owner/repo/file.onnx"),
    ],
)
def test_what_cannot_be_loaded_gets_a_next_step(source, advice):
    assert advice in refusal(source)


def test_random_weights_are_only_for_built_in_models():
    assert "built-in" in refusal(networks.small_cnn("m.onnx"), random_weights=True)


def test_too_large_a_file_is_refused_unread():
    with Path("huge.onnx").open("wb") as file:
        file.truncate(reading.MAX_FILE_BYTES + 1)  # sparse
    assert "limit for an ONNX file is 2 GiB" in refusal("huge.onnx")


def test_too_much_external_data_is_refused_unread():
    path = with_external_data("m")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].dims[0] = 2**32
    Path(path).write_bytes(model.SerializeToString())
    assert "the limit is 16 GiB" in refusal(path)


def test_too_many_nodes_are_refused():
    model = onnx.load(networks.small_cnn("m.onnx"))
    model.graph.node.extend([model.graph.node[1]] * reading.MAX_NODES)
    onnx.save(model, "m.onnx")
    assert "the limit is 100,000" in refusal("m.onnx")


def test_nodes_inside_functions_count_once_for_each_call():
    header = '<domain: "f", opset_import: ["": 17, "f": 1]>'
    functions = [f"{header} F0 (x) => (y) {{ y = Relu (x) }}"] + [
        f"{header} F{n} (x) => (y) {{ t = f.F{n - 1} (x) y = f.F{n - 1} (t) }}"
        for n in range(1, 21)
    ]
    graph = "g (float[2] x) => (float[2] y) { y = f.F20 (x) }"
    assert "1,048,576 nodes" in refusal(networks.save("m.onnx", "\n".join([graph, *functions])))
