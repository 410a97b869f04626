"""A full folder is named, and nothing else is blamed."""

import os

import pytest

from farm.errors import DiskFull, InputError
from farm.host import disk
from tests.support import networks, web
from tests.support.disks import on_small_disk

MEGABYTE = 1024  # in kilobytes, as disks are given


@pytest.fixture
def model():
    """Has 4 MB of weights."""
    text = "m (float[1,1024] x) => (float[1,1024] y) { y = MatMul (x, w) }"
    return networks.save("m.onnx", text, {"w": (1024, 1024)})


def assert_names(done, folder):
    assert done.returncode == 1, done.stderr
    assert f"No space left in {folder}: its disk is full" in done.stderr
    for blame in ("Traceback", "compile", "crash", "ONNX", "network", "exit status"):
        assert blame not in done.stderr


def test_another_failure_passes_through_a_scratch_folder(tmp_path):
    with pytest.raises(InputError, match="bad model"), disk.scratch(tmp_path / "new") as folder:
        (folder / "file").touch()
        raise InputError("bad model")
    assert not folder.exists()


def test_a_programs_own_report_counts_though_there_is_room_again(tmp_path):
    with pytest.raises(DiskFull, match="is full"), disk.scratch(tmp_path):
        raise RuntimeError("error: unable to write: NoSpaceLeft")


@pytest.mark.slow
@pytest.mark.parametrize("kilobytes", [4, 2 * MEGABYTE, 6 * MEGABYTE], ids=["start", "tvm", "link"])
def test_a_cache_that_fills_while_building(tmp_path, model, kilobytes):
    small = tmp_path / "small"
    command = "-m", "farm", "build", model, "-o", "out"
    done = on_small_disk(small, kilobytes, *command, environment={"FARM_CACHE": str(small)})
    assert_names(done, small)


@pytest.mark.slow
@pytest.mark.parametrize("on_hub", [False, True])
def test_a_cache_that_fills_while_downloading(tmp_path, model, on_hub):
    small = tmp_path / "small"
    with web.serving({"/team/net/resolve/main/m.onnx": model.read_bytes()}) as server:
        address = "hf://team/net" if on_hub else f"{server.url}/team/net/resolve/main"
        environment = {"FARM_CACHE": str(small), "HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0"}
        command = "-m", "farm", "tasks", f"{address}/m.onnx"
        assert_names(on_small_disk(small, 2 * MEGABYTE, *command, environment=environment), small)


@pytest.mark.slow
def test_a_full_output_folder(tmp_path, model):
    small = tmp_path / "small"
    done = on_small_disk(small, 2 * MEGABYTE, "-m", "farm", "build", model, "-o", small)
    assert_names(done, small)


@pytest.mark.slow
def test_a_kernel_compiles_though_the_temporary_folder_is_full(tmp_path):
    script = """if True:
        import os, tempfile
        from farm.ir.target import Target
        from farm.builds import pool
        from farm.link.candidate import build_peak_kernel
        target = Target(os.uname().machine + "-unknown-linux-gnu")
        with pool.LocalPool(1) as workers, tempfile.TemporaryFile(buffering=0) as filler:
            workers.call(build_peak_kernel, target, 1, timeout=300)
            filler.write(bytes(1 << 20))
            made = workers.call(build_peak_kernel, target, 1, timeout=300)
            print(made.code[1:4].decode())
    """
    small = tmp_path / "small"
    done = on_small_disk(small, 64, "-c", script, environment={"TMPDIR": str(small)})
    assert (done.returncode, done.stdout) == (0, "ELF\n"), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("kilobytes", [4, 200], ids=["compile", "link"])
def test_a_cache_that_fills_while_the_agent_is_built(tmp_path, kilobytes):
    (tmp_path / "main.cc").write_text("int main() {}")
    script = f"""if True:
        from pathlib import Path
        from farm.agent import runtime
        from farm.ir.target import Target
        from farm.toolchains.zig import zig_toolchain
        runtime._SOURCE, runtime._UNITS = Path.cwd(), ["main.cc"]
        try:
            runtime.build_agent(zig_toolchain(Target("{os.uname().machine}-unknown-linux-gnu")))
        except Exception as error:
            raise SystemExit(error)
    """
    small = tmp_path / "small"
    done = on_small_disk(small, kilobytes, "-c", script, environment={"FARM_CACHE": str(small)})
    assert_names(done, small)


@pytest.mark.slow
def test_a_small_temporary_folder_is_named_by_a_command_that_needs_it(tmp_path, model):
    small = tmp_path / "small"
    environment = {"TMPDIR": str(small)}
    done = on_small_disk(small, 4, "-m", "farm", "tasks", model, environment=environment)
    assert done.returncode == 0, done.stderr
    command = "-m", "farm", "tune", model, "--trials", "1"
    assert_names(on_small_disk(small, 4, *command, environment=environment), small)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "kilobytes"),
    [("FARM_CACHE", 4), ("FARM_CACHE", 6 * MEGABYTE), ("FARM_HOME", 3 * MEGABYTE)],
    ids=["test kernel", "library", "upload"],
)
@pytest.mark.parametrize("command", [["run"], ["tune", "--trials", "1"]], ids=["run", "tune"])
def test_no_device_is_blamed(tmp_path, model, command, variable, kilobytes):
    small = tmp_path / "small"
    arguments = "-m", "farm", *command, model
    done = on_small_disk(small, kilobytes, *arguments, environment={variable: str(small)})
    assert_names(done, small)
    assert f"farm: No space left in {small}" in done.stderr
    assert "Configs that failed" not in done.stdout + done.stderr
