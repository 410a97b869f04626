"""The model options reach every function, command and nightly job."""

import inspect

import pytest
import typer

import farm
from farm.cli import create_app
from farm.nightly.jobs import Job
from farm.planning.options import DEFAULTS, ModelOptions
from farm.settings import NightlyJob

NAMES = ["tune", "tasks", "build", "run", "bench"]


def test_every_option_has_a_default():
    assert DEFAULTS.keys() == ModelOptions.__annotations__.keys()


@pytest.mark.parametrize("name", NAMES)
def test_a_function_lists_them_and_refuses_others(name):
    function = getattr(farm, name)
    defaults = {p.name: p.default for p in inspect.signature(function).parameters.values()}
    assert defaults.items() >= {("shapes", None), ("inputs", None), ("random_weights", False)}
    with pytest.raises(TypeError, match="unexpected keyword argument 'shape'"):
        function("m.onnx", *["out"] * (name == "build"), shape={})


@pytest.mark.parametrize("name", NAMES)
def test_a_command_has_their_flags(name):
    command = typer.main.get_command(create_app()).commands[name]
    flags = {flag for parameter in command.params for flag in parameter.opts}
    assert flags >= {"--shape", "--input", "--random-weights"}


def test_a_nightly_job_passes_on_those_that_it_has():
    entry = NightlyJob(model="resnet18", trials=1, shapes={"x": (1, 2)}, random_weights=True)
    options = Job("name", "folder", None, entry).model_options
    assert options.items() >= {"shapes": {"x": (1, 2)}, "random_weights": True}.items()
    assert "trials" not in options
