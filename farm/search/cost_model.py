"""An XGBoost model, shared by all tasks, that corrects the templates' analytic estimate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from farm.ir.config import Config
from farm.search.spaces import Floats

MAX_ROWS = 1536
ROUNDS = 32
# Errors in log seconds are clipped to this, since some timings are disturbed.
MAX_ERROR = 0.25
PARAMETERS = {
    "nthread": 1,
    "max_depth": 4,
    "eta": 0.15,
    "lambda": 1.0,
    "colsample_bytree": 0.5,
    "min_child_weight": 2.0,
    "max_bin": 32,
    "base_score": 0.0,
    "disable_default_eval_metric": True,
    "verbosity": 0,
}


@dataclass(frozen=True)
class TaskTimings:
    """Timings of one task in one scope: rows from `CostModel.encode`, and their log seconds."""

    rows: Floats
    log_seconds: Floats
    weight: float = 1.0


class CostModel:
    """A learnt correction of the analytic estimate.

    Predicts a config's log seconds up to a constant for each task and scope. Only differences
    within a task are learnt, so devices of any speed can teach each other. Until it is first
    fitted, it gives the estimate.
    """

    def __init__(self, seed: int) -> None:
        self._columns = {"log estimate": 0}
        self._booster: Any = None
        self._fitted_width = 0
        self._random = np.random.default_rng(seed)
        self.generation = 0

    def encode(
        self, configs: Sequence[Config], features: Sequence[Mapping[str, float]], flops: int
    ) -> Floats:
        """A row of features for each config. New templates add columns, which `stack` pads."""
        described = [
            {
                **values,
                "log estimate": math.log(max(values["estimate"], 1.0)),
                "estimate per flop": values["estimate"] / max(flops, 1),
                f"template {config.template}": 1.0,
            }
            for config, values in zip(configs, features, strict=True)
        ]
        columns = [
            [self._columns.setdefault(name, len(self._columns)) for name in values]
            for values in described
        ]
        rows = np.full((len(described), len(self._columns)), np.nan, np.float32)
        for row, where, values in zip(rows, columns, described, strict=True):
            row[where] = list(values.values())
        return rows

    def fit(self, tasks: Sequence[TaskTimings]) -> None:
        tasks = self.thinned([task for task in tasks if len(task.rows) > 1])
        if not tasks:
            return
        import xgboost  # It takes a second, which a run with nothing to search is spared.

        rows = stack([task.rows for task in tasks])
        residuals = np.concatenate([task.log_seconds for task in tasks]) - rows[:, 0]
        sizes = np.array([len(task.rows) for task in tasks])
        group = np.repeat(np.arange(len(tasks)), sizes)
        weights = np.array([task.weight for task in tasks])[group]

        def within_tasks(values: Floats) -> Floats:
            centred: Floats = values - (np.bincount(group, values) / sizes)[group]
            return centred

        def objective(predicted: Floats, _: object) -> tuple[Floats, Floats]:
            errors = np.clip(within_tasks(predicted - residuals), -MAX_ERROR, MAX_ERROR)
            return within_tasks(errors) * weights, weights

        data = xgboost.DMatrix(rows, nthread=1)
        self._booster = xgboost.train(PARAMETERS, data, ROUNDS, obj=objective)
        self._fitted_width = rows.shape[1]
        self.generation += 1

    def predict(self, rows: Floats) -> Floats:
        predicted: Floats = rows[:, 0].astype(np.float64)
        if self._booster is not None:
            predicted += self._booster.inplace_predict(_with_width(rows, self._fitted_width))
        return predicted

    def thinned(self, tasks: list[TaskTimings]) -> list[TaskTimings]:
        """At most MAX_ROWS rows. The tasks with most rows are cut first, but keep their fastest."""
        tasks = sorted(tasks[: MAX_ROWS // 4], key=lambda task: len(task.rows))
        thinned, room = [], MAX_ROWS
        for position, task in enumerate(tasks):
            size = min(len(task.rows), room // (len(tasks) - position))
            order = np.argsort(task.log_seconds)
            self._random.shuffle(order[size // 2 :])
            kept = order[:size]
            thinned.append(TaskTimings(task.rows[kept], task.log_seconds[kept], task.weight))
            room -= size
        return thinned


def stack(blocks: Sequence[Floats]) -> Floats:
    width = max(block.shape[1] for block in blocks)
    return np.concatenate([_with_width(block, width) for block in blocks])


def _with_width(rows: Floats, width: int) -> Floats:
    if rows.shape[1] == width:
        return rows
    resized = np.full((len(rows), width), np.nan, np.float32)
    resized[:, : rows.shape[1]] = rows[:, :width]
    return resized
