"""What is in FARM_CACHE is verified before use. Downloads are tested with the models."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import farm
from farm.agent import runtime
from farm.devices import health, scripts
from farm.host import cache
from farm.ir.target import Target
from farm.toolchains.custom import custom_toolchain
from farm.toolchains.zig import zig_toolchain
from tests.support import networks
from tests.support.disks import DAMAGES
from tests.support.tools import require


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("victim", ["entry", "entry.sha256"])
def test_a_file_is_made_once_and_again_when_damaged(tmp_path, victim, damage):
    made = []

    def fetch():
        return cache.cached_file(tmp_path / "entry", lambda p: made.append(p.write_text("right")))

    assert (fetch(), len(made)) == (fetch(), 1)
    DAMAGES[damage](tmp_path / victim)
    assert (fetch().read_text(), len(made)) == ("right", 2)


def test_an_entry_cannot_stand_in_for_another(tmp_path):
    cache.cached_file(tmp_path / "a", lambda path: path.write_text("a"))
    for ending in ("", ".sha256"):
        (tmp_path / f"a{ending}").rename(tmp_path / f"b{ending}")
    assert cache.cached_file(tmp_path / "b", lambda path: path.write_text("b")).read_text() == "b"


def test_of_many_who_want_a_folder_one_fills_it(tmp_path):
    made = []

    def fetch(_):
        fill = lambda folder: made.append((folder / "file").write_text("right"))  # noqa: E731
        return (cache.cached_folder(tmp_path / "entry", fill) / "file").read_text()

    with ThreadPoolExecutor(8) as pool:
        assert (list(pool.map(fetch, range(8))), len(made)) == (["right"] * 8, 1)


def test_a_damaged_library_is_built_again(tmp_path):
    model = networks.save("m.onnx", "m (float[1,8] x) => (float[1,8] y) { y = Relu (x) }")
    right = farm.build(model, "out").library.read_bytes()
    for damage in ("altered", "truncated"):
        (library,) = tmp_path.glob("cache/libraries/*.so")
        DAMAGES[damage](library)
        assert farm.build(model, "out").library.read_bytes() == right


def test_a_damaged_agent_or_part_of_one_is_built_again(tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.mkdir()
    (source / "main.cc").write_text("int main() { return 42; }")
    monkeypatch.setattr(runtime, "_SOURCE", source)
    monkeypatch.setattr(runtime, "_UNITS", ("main.cc",))
    here = Target(f"{os.uname().machine}-unknown-linux-gnu")
    toolchain = custom_toolchain(here, (require("c++"),))
    agent = runtime.build_agent(toolchain)
    (part,) = tmp_path.glob("cache/runtime/*/*.o")
    right = {path: path.read_bytes() for path in (agent, part)}
    for damage in DAMAGES.values():
        for path in right:
            damage(path)
        assert runtime.build_agent(toolchain) == agent
        assert {path: path.read_bytes() for path in right} == right
    Path(agent).chmod(0o644)
    assert subprocess.run([runtime.build_agent(toolchain)]).returncode == 42


def test_a_damaged_test_kernel_is_compiled_again(tmp_path):
    toolchain = zig_toolchain(Target("aarch64-unknown-linux-gnu"))
    health._libraries.clear()
    right = health.health_library(toolchain)
    health._libraries.clear()
    DAMAGES["truncated"](next(tmp_path.glob("cache/health/*.o")))
    assert health.health_library(toolchain) == right


@pytest.mark.parametrize("damage", DAMAGES)
def test_an_agent_that_was_damaged_on_its_device_is_uploaded_again(tmp_path, damage):
    agent, root, uploads = tmp_path / "agent", tmp_path / "device", []
    agent.write_bytes(b"a program")

    def run(script):
        return subprocess.getoutput(f"root={root}; {script}")

    def install():
        upload = lambda file, name: uploads.append(shutil.copy(file, root / name))  # noqa: E731
        return root / scripts.install(agent, "place", run, upload)

    assert (install(), len(uploads)) == (install(), 1)
    DAMAGES[damage](install())
    assert install().read_bytes() == b"a program"
