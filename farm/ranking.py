"""The one rule for which of a task's configs is best."""

from farm.ir.config import Config
from farm.records import Outcome, Trial


class Ranking:
    """The configs of one task in one scope, judged by its trials. Add those oldest first.

    `checked` has each config's latest checked trial and `finals` its latest final, unless it has
    failed since. `failed` has those that are out of the running, and why.
    """

    def __init__(self) -> None:
        self.checked: dict[Config, Trial] = {}
        self.finals: dict[Config, Trial] = {}
        self.failed: dict[Config, Outcome] = {}
        self._wrong_code: dict[Config, set[str | None]] = {}

    def add(self, trial: Trial) -> bool:
        """False if the trial doesn't count, because its code has given a wrong answer."""
        config = trial.config
        wrong = self._wrong_code.get(config)
        if wrong and (trial.fingerprint is None or trial.fingerprint in wrong):
            return False
        if trial.outcome is Outcome.WRONG:
            self._wrong_code.setdefault(config, set()).add(trial.fingerprint)
        if trial.seconds is None:
            self.failed[config] = trial.outcome
            self.checked.pop(config, None)
            self.finals.pop(config, None)
        elif trial.checked:
            self.failed.pop(config, None)
            self.checked[config] = trial
            if trial.final:
                self.finals.pop(config, None)  # So that the latest comes last.
                self.finals[config] = trial
        elif self.failed.get(config) is not Outcome.WRONG:
            self.failed.pop(config, None)
        return True

    @property
    def best(self) -> Trial | None:
        """The winner of the latest final, else the fastest checked trial.

        The fastest of many timings, taken on different days and devices, is mostly the luckiest.
        """
        rivals = list(self.checked.values())
        if finals := list(self.finals.values()):
            latest = finals[-1].run_id, finals[-1].device
            rivals = [trial for trial in finals if (trial.run_id, trial.device) == latest]
        return min(rivals, key=lambda trial: trial.seconds or 0.0, default=None)
