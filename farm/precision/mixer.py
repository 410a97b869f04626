"""One command's work on a model's precision, which its device classes share."""

import threading
from collections.abc import Callable

from farm.models.model import Model
from farm.precision import reuse, samples
from farm.precision.reuse import Decision, Request
from farm.precision.samples import Samples
from farm.precision.study import Study
from farm.records import Selection
from farm.store.database import Store


class Mixer:
    """Hold `lock` while using the study, which remembers what it has worked out.

    Of several shapes, the first is the `lender` of its calibration to the others.
    """

    def __init__(
        self,
        model: Model,
        tolerance: float | None,
        given: Samples | None,
        lender: "Mixer | None" = None,
    ) -> None:
        self.model, self.lock, self._lender = model, threading.Lock(), lender
        self.notices = given.notices if given else ()
        self._given = given
        digest = given.digest if given else None
        self._request = Request(model.identity.allowed_precision, tolerance, digest)
        self._study: Study | None = None

    def decide(self, store: Store, selection: Selection | None, is_tuning: bool) -> Decision:
        """Raises InputError if samples are needed, and none were given."""
        own = selection.mix if selection else None
        return reuse.decide(self._request, own, store.mixes(self.model.identity), is_tuning)

    def study(self, checkpoint: Callable[[], None] = lambda: None) -> Study:
        if self._study is None:
            found = self._given or samples.made_up(self.model)
            lender = self._lender.study(checkpoint) if self._lender else None
            self._study = Study(self.model, self._request.precision, found, checkpoint, lender)
        return self._study
