import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from farm.host import paths

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests share one cache with each other, and none with the user: an agent takes minutes to build.
os.environ["FARM_CACHE"] = str(paths.cache().with_name("farm-tests"))
# No test asks Maven Central for ONNX Runtime's AAR.
os.environ["FARM_MAVEN_URL"] = "file:///no-maven-in-tests"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if "slow" in item.keywords])
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture(autouse=True)
def farm_home(tmp_path, monkeypatch):
    """Each test has a FARM_HOME and a working folder of its own, and so no settings."""
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("FARM_CONFIG", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def samples():
    """Public sample files, which are kept beside the checkout and not in it."""
    folder = Path(__file__).parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("../shared/samples is absent")
    return folder


@pytest.fixture(scope="session")
def cli():
    """Runs the real command, checks its exit status and returns the finished process."""

    def run(*arguments, status=0, timeout=600, **options):
        command = [sys.executable, "-m", "farm", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
