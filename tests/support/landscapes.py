"""Made-up spaces whose timings are known, and a loop that plays a planner on them."""

import functools
import itertools
import math
import random
from collections import Counter, deque

from farm.ir.config import Config
from farm.ir.machine import AVX2
from farm.ir.task import Operand, Task
from farm.operators.copy import Copy
from farm.operators.imported import Imported
from farm.records import Outcome, Scope, Trial
from farm.search.planner import Planner
from farm.search.spaces import Spaces

SCOPE = Scope("class", 1, "0.27")
FLOPS_PER_ROW = 1000


def tile(rows, block, unroll=1, template="tile"):
    return Config.of(template, 1, rows=rows, block=block, unroll=unroll)


TILES = [
    tile(*knobs) for knobs in itertools.product(range(1, 13), [2**n for n in range(8)], (1, 2, 4))
]
DEFAULT, FASTEST = TILES[0], tile(9, 32, 2)
OTHER_FORMS = [tile(rows, 1, template="other") for rows in (1, 2, 3)]
IMPORTED = Config.of("default", 1)


@functools.cache
def _made_up(op):
    return type(op, (Copy,), {"name": op})()


def task(rows, op="tiled"):
    """With op "either" it has a second template, with "fixed" or "onnx" only a default."""
    return Task(
        Imported("Tile", "") if op == "onnx" else _made_up(op),
        (Operand.dense((rows, 64)),),
        (rows, 64),
    )


def configs(task, machine=AVX2):
    spaces = {"tiled": TILES, "either": TILES + OTHER_FORMS, "fixed": [DEFAULT], "onnx": [IMPORTED]}
    return spaces[task.op]


def features(task, config, machine):
    """The estimate knows the task's size and nothing of the knobs, and doubts the other form."""
    estimate = task.shape[0] * (1100 if config.template == "other" else 1000)
    return {"estimate": estimate, "size": task.shape[0], **dict(config.knobs)}


SPACES = Spaces(
    default_config=lambda task, machine: configs(task)[0],
    configs=configs,
    fits=lambda task, config, machine: config.version == 1,
    features=features,
    flops=lambda task: task.shape[0] * FLOPS_PER_ROW,
)


def bowl(task, config):
    """A microsecond a row with FASTEST, and about twice that with the default."""
    if not config.knobs:
        return task.shape[0] * 1e-6
    steps = sum(abs(math.log2(value / FASTEST[knob])) for knob, value in config.knobs)
    return task.shape[0] * 1e-6 * (1 + 0.1 * steps)


def flat(task, config):
    return task.shape[0] * 1e-6


def trial(task, config, result, scope=SCOPE, **fields):
    """`result` is seconds or a failure."""
    outcome, seconds = (result, None) if isinstance(result, Outcome) else (Outcome.OK, result)
    return Trial(task.id, config, scope, outcome, seconds, "device", **fields)


def planner_for(tasks, history=(), experience=(), seed=0, peak_flops=None):
    return Planner(tasks, AVX2, history, experience, seed, peak_flops, spaces=SPACES)


def play(planner, tasks, device=bowl, *, trials=None, depth=1, noise=0.0):
    """With `depth` proposals out at once, for so many trials or else until it is finished."""
    by_id, luck = {task.id: task for task, _ in tasks}, random.Random(0)
    out, done = deque(), []
    while True:
        while len(out) < depth and (
            len(done) + len(out) < trials if trials else not planner.finished
        ):
            if (proposal := planner.propose()) is None:
                break
            out.append(proposal)
        if not out:
            return done
        proposal = out.popleft()
        task = by_id[proposal.task_id]
        config = proposal.config or Config.of_trace([[], [proposal.seed]])
        result = device(task, config)
        if not isinstance(result, Outcome):
            result *= math.exp(luck.gauss(0, noise))
        done.append(trial(task, config, result))
        planner.observe(proposal, done[-1])


def tried(trials, task):
    return [trial.config for trial in trials if trial.task_id == task.id]


def repeats(trials):
    return [key for key, n in Counter((t.task_id, t.config) for t in trials).items() if n > 1]
