"""Takes a dataset through a library and through float32, a few samples at a time."""

import collections
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from farm.evaluation import differences
from farm.evaluation.boxes import Detector
from farm.evaluation.dataset import Dataset
from farm.evaluation.differences import Change, Differences, Sums
from farm.evaluation.masks import Segmenter
from farm.evaluation.scores import Example, Metric, Outputs
from farm.frontend.model import Model
from farm.host import background, cores
from farm.networks import reference
from farm.precision.parts import parts_finder
from farm.verify.compare import agrees

Progress = Callable[[int, int], None]  # takes the samples that are done, and their total
_MOST_IN_BATCH, _BATCH_BYTES = 16, 16 << 20
_MOST_HOST_THREADS = 8
# A library in the file's own precision is compared on the first samples, and then on a few.
_FIRST_COMPARED, _EVERY = 32, 50
_SAME_ANSWER = 1e-4  # of an output's range


class Answerer(Protocol):
    """Where a library runs. Several threads may ask at once."""

    @property
    def width(self) -> int:
        """How many batches it can work on at a time."""

    def answer(self, examples: Sequence[Example]) -> Sequence[Outputs]: ...


@dataclass(frozen=True)
class _Answered:
    example: Example
    ours: Outputs
    exact: Outputs
    difference: tuple[Change, Sums] | None = None


class Stream:
    """`model` is the user's own, which ONNX Runtime runs on the host.

    Unless the library `is_lowered`, it computes that very model, and stands for float32 itself.
    """

    def __init__(self, dataset: Dataset, model: Model, is_lowered: bool) -> None:
        self._dataset, self._is_lowered = dataset, is_lowered
        arrays = (*model.sample.inputs, *model.sample.outputs, *model.sample.outputs)
        size = sum(array.nbytes for array in arrays)
        self._batch = int(np.clip(_BATCH_BYTES // max(size, 1), 1, _MOST_IN_BATCH))
        with cores.working():
            self._float32, self._parts_of = _reference(model), parts_finder(model)

    def run(self, answerer: Answerer, metric: Metric | None, progress: Progress) -> Differences:
        """Results are taken in the samples' order, so they don't depend on the devices' speeds."""
        total, done, found = len(self._dataset), 0, Differences()
        starts = collections.deque(range(0, total, self._batch))
        running: collections.deque[Future[list[_Answered]]] = collections.deque()
        threads = min(cores.available(), _MOST_HOST_THREADS)
        progress(done, total)
        try:
            while starts or running:
                while starts and len(running) < max(2 * answerer.width, threads):
                    running.append(background.spawn(self._answer, starts.popleft(), answerer))
                batch = running.popleft().result()
                with cores.working():
                    for each in batch:
                        if metric:
                            metric.add(each.example, each.ours, each.exact)
                        if each.difference:
                            found.add(*each.difference)
                progress(done := done + len(batch), total)
        except Exception:
            wait(running, timeout=30)  # A thread inside ONNX Runtime would abort Python's exit.
            raise
        return found

    def _answer(self, start: int, answerer: Answerer) -> list[_Answered]:
        places = range(start, min(start + self._batch, len(self._dataset)))
        with cores.working():
            examples = list(map(self._dataset.example, places))
        answers = answerer.answer(examples)
        with cores.working():
            return list(map(self._compared, places, examples, answers))

    def _compared(self, at: int, example: Example, ours: Outputs) -> _Answered:
        if not self._is_lowered and at >= _FIRST_COMPARED and at % _EVERY:
            return _Answered(example, ours, ours)
        exact, task = self._float32.run(example.feed), self._dataset.task
        (parts,) = self._parts_of([example.feed]) or [()]
        sums = differences.part_sums(ours, exact, parts)
        is_embedding = not isinstance(task, Segmenter | Detector)
        change = Change(
            example.file,
            differences.worst_error(sums),
            task.agreement(example, ours, exact) if task else None,
            differences.cosine(ours[0], exact[0]) if is_embedding else None,
        )
        return _Answered(example, ours, exact if self._is_lowered else ours, (change, sums))


def _reference(model: Model) -> reference.Session:
    """With ONNX Runtime's optimisations, unless they change the answer."""
    sample = model.sample
    fast = reference.Session(sample.network, reference.fastest_options(1))
    pairs = zip(fast.run(sample.feed), sample.outputs, strict=True)
    is_same = all(agrees(ours, right, _SAME_ANSWER) for ours, right in pairs)
    return fast if is_same else reference.Session(sample.network)
