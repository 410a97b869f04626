import pytest

from farm.coordinator.client import connect
from farm.devices import health
from farm.devices.local import local_class
from farm.errors import FarmError
from farm.ir.target import Target
from farm.settings import Settings
from farm.toolchains import toolchain_for
from tests.support.farms import open_session


def test_a_kernel_that_runs_but_is_wrong_fails(tmp_path):
    toolchain = toolchain_for(local_class().target, Settings())
    (tmp_path / "k.cc").write_text(f'extern "C" int __tvm_ffi_{health.ENTRY}() {{ return 0; }}')
    toolchain.run([*toolchain.cxx, "-O1", "-fPIC", "-c", "k.cc", "-o", "k.o"], 300)
    toolchain.link([tmp_path / "k.o"], tmp_path / "k.so")
    with connect(Settings()) as farm, open_session(farm, "local") as opened:
        health.check_health(opened, health.health_library(toolchain))
        with pytest.raises(FarmError, match="wrong answer"):
            health.check_health(opened, (tmp_path / "k.so").read_bytes())


@pytest.mark.slow
def test_a_misspelt_cpu_is_named():
    toolchain = toolchain_for(Target("aarch64-unknown-linux-gnu", "cortex-a67"), Settings())
    with pytest.raises(FarmError, match="knows no mcpu 'cortex-a67'"):
        health.health_library(toolchain)
