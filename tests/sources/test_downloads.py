import os
from pathlib import Path

import onnx
import pytest

from farm.errors import FarmError, InputError
from farm.frontend.loading import load_model, model_file
from tests.support import networks, web
from tests.support.disks import DAMAGES


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def server():
    """Has a model with external data, as a plain site and as a hub repository would."""
    model = onnx.load(networks.small_cnn("whole.onnx"))
    onnx.save(model, "split.onnx", save_as_external_data=True, location="weights 1.data")
    files = {"/page.onnx": b"<html>Sign in</html>"}
    for folder in ("/nets", "/team/net/resolve/main/onnx", "/team/net/resolve/v2/onnx"):
        files[f"{folder}/model.onnx"] = Path("split.onnx").read_bytes()
        files[f"{folder}/weights 1.data"] = Path("weights 1.data").read_bytes()
    with web.serving(files) as running:
        yield running


def test_a_url_is_fetched_once_with_its_data_and_a_progress_bar(server, capsys):
    url = f"{server.url}/nets/model.onnx?download=true"
    assert load_model(url).identity == load_model(url).identity == load_model("split.onnx").identity
    assert server.requests == ["/nets/model.onnx", "/nets/weights 1.data"]
    printed = capsys.readouterr()
    assert ("model.onnx" in printed.err, "kB" in printed.err, printed.out) == (True, True, "")


@pytest.mark.parametrize("repository", ["team/net", "team/net@v2"])
def test_a_hub_file_is_fetched_once_and_named_after_its_repository(server, monkeypatch, repository):
    web.use_hub(monkeypatch, server.url)
    identity = load_model(f"hf://{repository}/onnx/model.onnx").identity
    assert (identity, identity.name) == (load_model("split.onnx").identity, "net")
    assert any("/v2/" in path for path in server.requests) == ("@" in repository)
    server.requests.clear()
    load_model(f"hf://{repository}/onnx/model.onnx")
    assert server.requests == []


def test_a_missing_file_is_the_users_mistake(server, monkeypatch):
    web.use_hub(monkeypatch, server.url)
    with pytest.raises(InputError, match=r"/none.onnx answered 404") as raised:
        load_model(f"{server.url}/none.onnx?token=secret")
    assert "secret" not in str(raised.value)
    with pytest.raises(InputError, match=r"has no none.onnx in team/net"):
        load_model("hf://team/net/none.onnx")


def test_a_failed_download_is_not_kept(server):
    with pytest.raises(InputError, match=r"/page.onnx is not an ONNX model"):
        load_model(f"{server.url}/page.onnx")
    server.files["/page.onnx"] = Path("whole.onnx").read_bytes()
    server.claimed_size = len(server.files["/page.onnx"]) + 1
    with pytest.raises(FarmError, match="the connection ended after"):
        load_model(f"{server.url}/page.onnx")
    server.claimed_size = None
    assert load_model(f"{server.url}/page.onnx").identity == load_model("whole.onnx").identity


def test_too_large_a_download_is_refused_at_once(server, monkeypatch):
    web.use_hub(monkeypatch, server.url)
    server.claimed_size = 2**40
    for address in (f"{server.url}/nets/model.onnx", "hf://team/net/onnx/model.onnx"):
        with pytest.raises(InputError, match="over the limit of 2 GiB"):
            load_model(address)


def test_a_downloaded_model_cannot_ask_for_data_outside_its_folder(server):
    model = onnx.load("split.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../other.data"
    server.files["/nets/model.onnx"] = model.SerializeToString()
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(f"{server.url}/nets/model.onnx")
    assert server.requests == ["/nets/model.onnx"]


def test_a_server_that_is_down_is_reported():
    with web.closed_port() as url, pytest.raises(FarmError, match="Connection refused"):
        load_model(f"{url}/model.onnx")


def test_without_the_hub_a_built_in_model_needs_random_weights(cli):
    with web.closed_port() as url:
        offline = {**os.environ, "HF_ENDPOINT": url}
        refused = cli("tasks", "resnet18", status=1, env=offline)
        assert url in refused.stderr
        assert "--random-weights" in refused.stderr
        listed = cli("tasks", "resnet18", "--random-weights", env=offline)
    assert "resnet18 has random weights" in listed.stderr


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("victim", ["model.onnx", "weights 1.data"])
def test_a_damaged_download_is_fetched_again(server, tmp_path, victim, damage):
    url = f"{server.url}/nets/model.onnx"
    right = load_model(url).identity
    DAMAGES[damage](next(tmp_path.glob(f"cache/downloads/*/{victim}")))
    assert load_model(url).identity == right


def test_a_damaged_download_is_not_used_when_there_is_no_other(server, tmp_path):
    url = f"{server.url}/nets/model.onnx"
    load_model(url)
    server.files.clear()
    DAMAGES["altered"](next(tmp_path.glob("cache/downloads/*/*.data")))
    with pytest.raises(FarmError, match=r"cached copy .* is damaged.* answered 404"):
        load_model(url)


def test_a_download_without_a_checksum_is_fetched_again(server, tmp_path):
    url = f"{server.url}/nets/model.onnx"
    right = load_model(url).identity
    next(tmp_path.glob("cache/downloads/*.sha256")).unlink()
    files, server.files = server.files, {}
    with pytest.raises(FarmError, match="is damaged"):
        load_model(url)
    server.files = files
    assert load_model(url).identity == right


def test_a_damaged_built_in_model_is_generated_again():
    path = model_file("mobilenetv2")
    right = path.read_bytes()
    DAMAGES["altered"](path)
    assert model_file("mobilenetv2").read_bytes() == right
