"""The search of a real run, in this process and with a builder of the benchmark's choice."""

import contextlib
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from farm.builds.builder import BuilderFactory, LibraryBuilder
from farm.builds.pool import COMPILER_MODULES, LocalPool
from farm.builds.timeouts import Timeouts
from farm.builds.worker import WorkFailed
from farm.coordinator.client import Farm, connect
from farm.frontend import lowering
from farm.frontend.model import Model
from farm.host import install
from farm.ir.config import Config
from farm.ir.program import Program
from farm.ir.target import Target
from farm.records import ModelIdentity, Scope, Trial
from farm.settings import load_settings
from farm.store.database import open_store
from farm.tuning.progress import Progress
from farm.tuning.run import RunSpec
from farm.tuning.run_group import RunGroup
from farm.tuning.searching import Budget

SMALL_NETWORK = """
<ir_version: 10, opset_import: ["": 17]>
small (float[1,32,12,12] data) => (float[1,64,6,6] result) {
    first = Conv <pads = [1,1,1,1]> (data, w1)
    second = Conv <pads = [1,1,1,1], strides = [2,2]> (first, w2)
    result = Conv (second, w3)
}"""


class SearchBuilder(LibraryBuilder):
    """Leaves the whole model unbuilt, since `search` stops before it is needed."""

    def model(
        self, program: Program, identity: ModelIdentity, configs: Mapping[str, Config]
    ) -> Path:
        raise WorkFailed("the benchmark builds no model")


class _Enough(Exception):
    pass


@dataclass(frozen=True)
class _BuilderFactory(BuilderFactory):
    kind: type[LibraryBuilder]

    def builder(
        self, key: str, target: Target, threads: int, stop: threading.Event
    ) -> LibraryBuilder:
        return self.kind(**vars(super().builder(key, target, threads, stop)))


def small_network(folder: Path) -> str:
    network = onnx.parser.parse_model(SMALL_NETWORK)
    shapes = {"w1": (48, 32, 3, 3), "w2": (96, 48, 3, 3), "w3": (64, 96, 1, 1)}
    for name, shape in shapes.items():
        weights = np.random.default_rng(0).normal(0, 0.05, shape).astype(np.float32)
        network.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(network, folder / "small.onnx")
    return str(folder / "small.onnx")


@contextlib.contextmanager
def new_farm(*devices: dict[str, Any]) -> Iterator[Farm]:
    """The real coordinator, with an empty database."""
    with tempfile.TemporaryDirectory(prefix="farm-") as home:
        os.environ["FARM_HOME"] = home
        path = Path(home, "devices.yaml")
        path.write_text(json.dumps({"devices": devices}), encoding="utf-8")
        with connect(load_settings(path)) as farm:
            yield farm


def search(
    farm: Farm,
    model: Model,
    builder: type[LibraryBuilder],
    enough: Callable[[Progress], bool],
    *,
    compiles: bool = False,
    timeouts: Timeouts | None = None,
    keys: Sequence[str] = (),
) -> list[Trial]:
    """Gives the trials in their order. Devices run one thread."""

    def watch(runs: Sequence[Progress]) -> None:
        if any(map(enough, runs)):
            raise _Enough

    lowered = lowering.lower(model)
    spec = RunSpec(model, len(lowered.kernels), Budget(trials=10**9), 1, 0, 1, {})
    keys = keys or [farm.settings.devices[0].key]
    with open_store() as store, LocalPool(preload=COMPILER_MODULES if compiles else ()) as pool:
        builders = _BuilderFactory(pool, pool, farm.settings, timeouts or Timeouts(), builder)
        with contextlib.suppress(_Enough):
            results = RunGroup(spec, keys, farm, store, builders).execute(watch)
            raise RuntimeError(f"the run ended too soon: {results}")
        scopes = [Scope(each.id, 1, install.check_install()) for each in store.classes()]
        trials = [trial for scope in scopes for trial in store.trials(scope, lowered.kernels)]
    return sorted(trials, key=lambda trial: trial.created)


def rate(trials: Sequence[Trial]) -> float:
    """Trials a second."""
    return (len(trials) - 1) / (trials[-1].created - trials[0].created)
