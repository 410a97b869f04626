"""Real timings of parts of a few tasks' spaces, on which a search can be played.

A recording keeps each config's features and place in the prior, so it outlives the templates
that it was made with.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from farm.backends import space
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.target import Gpu
from farm.ir.task import Task
from farm.operators import task_from_json
from farm.search.spaces import Spaces

RECORDING = Path(__file__).with_name("recording.jsonl")


@dataclass(frozen=True)
class RecordedTask:
    """`timings` and `features` are in the order of the prior, the default first."""

    task: Task
    count: int
    flops: int
    timings: dict[Config, list[float]]
    features: dict[Config, dict[str, float]]

    def seconds(self, config: Config) -> float:
        """The fastest timing, since disturbances only add time."""
        return min(self.timings[config])


@dataclass(frozen=True)
class Recording:
    about: str
    machine: Machine
    tasks: Sequence[RecordedTask]

    def foreign(self, other: Machine) -> "Recording":
        """With the estimate for another vector unit, and so its order and its defaults."""
        tasks = []
        for recorded in self.tasks:
            task = recorded.task
            guesses = {c: space.features(task, c, other)["estimate"] for c in recorded.timings}
            order = sorted(guesses, key=guesses.__getitem__)
            default = next(c for c in order if space.template_for(task, c, other).is_precise(c))
            timings = {config: recorded.timings[config] for config in (default, *order)}
            features = {c: {**recorded.features[c], "estimate": guesses[c]} for c in timings}
            tasks.append(replace(recorded, timings=timings, features=features))
        return replace(self, tasks=tasks)

    def spaces(self) -> Spaces:
        by_id = {recorded.task.id: recorded for recorded in self.tasks}
        return Spaces(
            default_config=lambda task, _: next(iter(by_id[task.id].timings)),
            configs=lambda task, _: list(by_id[task.id].timings),
            fits=lambda task, config, _: config in by_id[task.id].timings,
            features=lambda task, config, _: by_id[task.id].features[config],
            flops=lambda task: by_id[task.id].flops,
        )


def write(recording: Recording, path: Path) -> None:
    """A line about the whole, then for each task a line that names the columns of its configs."""
    lines: list[object] = [{"about": recording.about, "machine": asdict(recording.machine)}]
    for recorded in recording.tasks:
        knobs = sorted({name for config in recorded.timings for name, _ in config.knobs})
        others = sorted({name for row in recorded.features.values() for name in row} - set(knobs))
        head = {"task": recorded.task.to_json(), "count": recorded.count, "flops": recorded.flops}
        lines.append({**head, "knobs": knobs, "features": others})
        for config, timings in recorded.timings.items():
            features = recorded.features[config]
            lines.append(
                [
                    config.template,
                    [dict(config.knobs).get(name) for name in knobs],
                    [_short(features[name]) if name in features else None for name in others],
                    [_short(seconds) for seconds in timings],
                ]
            )
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    path.write_text(text, encoding="utf-8")


def read(path: Path = RECORDING) -> Recording:
    first, *lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    tasks: list[RecordedTask] = []
    for line in lines:
        if isinstance(line, dict):
            head = line
            tasks.append(
                RecordedTask(task_from_json(head["task"]), head["count"], head["flops"], {}, {})
            )
            continue
        template, knob_values, feature_values, timings = line
        knobs = {n: v for n, v in zip(head["knobs"], knob_values, strict=True) if v is not None}
        rest = {
            n: v for n, v in zip(head["features"], feature_values, strict=True) if v is not None
        }
        config = Config.of(template, 1, **knobs)
        tasks[-1].timings[config] = timings
        tasks[-1].features[config] = {**knobs, **rest}
    machine = first["machine"] | {"features": tuple(first["machine"].get("features", ()))}
    machine["gpu"] = Gpu(**machine["gpu"]) if machine.get("gpu") else None
    return Recording(first["about"], Machine(**machine), tasks)


def _short(value: float) -> float:
    rounded = float(f"{value:.4g}")
    return int(rounded) if rounded.is_integer() else rounded
