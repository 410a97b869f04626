"""One command's work on a model's precision, which its device classes share."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from farm import backends
from farm.frontend.model import Model
from farm.ir.machine import Machine
from farm.precision import mixed, mixing, reuse, samples
from farm.precision.borrowing import BorrowedStudy
from farm.precision.findings import findings_of
from farm.precision.recipe import Recipe
from farm.precision.reuse import Decision, Request
from farm.precision.samples import Samples
from farm.precision.study import BaseStudy, Study
from farm.records import Mix, Scope
from farm.store.database import Store


class Mixer:
    """Hold `lock` while using the study, which remembers what it has worked out.

    Of several shapes, the `first` chooses a mix that suits them all, and the others take it. A mix
    that is not stored is passed on to them through `chosen`.
    """

    def __init__(
        self,
        model: Model,
        tolerance: float | None,
        given: Samples | None,
        first: "Mixer | None" = None,
    ) -> None:
        self.model, self._given, self._first = model, given, first
        self.lock: threading.Lock = first.lock if first else threading.Lock()
        self.notices = given.notices if given else ()
        self.chosen: dict[Scope, Mix] = {}
        digest = given.digest if given else None
        self._request = Request(model.identity.allowed_precision, tolerance, digest)
        self._stored: list[Mix] = []
        self._study: BaseStudy | None = None
        self._shapes: list[Mixer] = first._shapes if first else []
        self._shapes.append(self)

    def read(self, store: Store) -> None:
        """Raises InputError if samples are needed, and none were given."""
        self._stored = store.mixes(self.model.identity)
        reuse.decide(self._request, None, [], self._stored, is_tuning=False)

    @property
    def stored_preprocessing(self) -> Mapping[str, Any] | None:
        """How the photos of the latest calibration were prepared."""
        return findings_of(self._stored[0]).preprocessing if self._stored else None

    def decision(self, store: Store, scope: Scope, machine: Machine, is_tuning: bool) -> Decision:
        """Raises InputError if samples are needed, and none were given."""
        self._stored = stored = store.mixes(self.model.identity)
        kinds = {each.id: each.target for each in store.classes()}
        alike = [
            mix
            for other in store.selection_scopes(self.model.identity)
            if (target := kinds.get(other.device_class))
            and backends.machine_for(target, machine.threads) == machine
            and (mix := self._selected(store, other))
        ]
        own = self._selected(store, scope)
        decision = reuse.decide(self._request, own, alike, stored, is_tuning)
        if first := self._first:
            return replace(
                decision, shared=first.chosen.get(scope) or first._selected(store, scope)
            )
        return decision

    def ready(
        self,
        decision: Decision,
        checkpoint: Callable[[], None] = lambda: None,
        is_lent: bool = True,
    ) -> tuple[Mix, Model] | None:
        """The mix that needs no choosing, if any: a stored one, or that of the first shape."""
        if decision.kept:
            return decision.kept, mixed.mixed_model(self.model, decision.kept)
        if decision.shared:
            study = self.study(checkpoint)
            recipe = study.adopted(Recipe.from_text(decision.shared.recipe))
            mix, model = mixing.judged_mix(study, recipe, decision.tolerance, is_lent)
            if mix.noise <= decision.tolerance:
                return replace(mix, remark=decision.shared.remark), model
        return None

    def study(self, checkpoint: Callable[[], None] = lambda: None) -> BaseStudy:
        if self._study is None:
            first, *others = (each._new_study(checkpoint) for each in self._shapes)
            first.serve(others)
            for mixer, study in zip(self._shapes, (first, *others), strict=True):
                mixer._study = study
        assert self._study
        return self._study

    def _new_study(self, checkpoint: Callable[[], None]) -> BaseStudy:
        precision = self._request.precision
        if self._given is None and precision == "int8":
            return BorrowedStudy(self.model, reuse.lender(self._stored) or self._stored[0])
        found = self._given or samples.made_up(self.model)
        return Study(self.model, precision, found, checkpoint)

    def _selected(self, store: Store, scope: Scope) -> Mix | None:
        selection = store.selection_to_build(self.model.identity, scope)
        return selection.mix if selection else None
