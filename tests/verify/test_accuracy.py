import math
import tomllib
from pathlib import Path

import numpy as np
import pytest

from farm.errors import FarmError
from farm.host import install
from farm.verify.compare import relative_error


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([-1.0, 3.5], [-1.0, 3.0], 0.125),
        ([2.5], [2.0], 0.25),
        ([0.5], [0.0], 0.5),
        ([math.nan, 1.0], [0.0, 1.0], math.inf),
        ([-math.inf, 1.0], [-math.inf, 2.0], 0.5),
        ([0.0, 1.0], [math.nan, 1.0], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([10**9, 0], [10**9 + 1, 0], 1 / (10**9 + 1)),
        ([True], [True], 0),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == error


def test_the_install_check_agrees_with_the_pins():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {"==".join(pin) for pin in install.REQUIRED.items()} <= set(project["dependencies"])


def test_another_ffi_is_refused_with_the_command_that_mends_it(monkeypatch):
    found = {**install.REQUIRED, "apache-tvm-ffi": "0.1.16"}
    monkeypatch.setattr(install.metadata, "version", found.get)
    with pytest.raises(FarmError, match=r"found 0\.1\.16.*pip install .*ffi==0\.1\.14"):
        install.check_install()
