"""When a failing device is quarantined, and how long a lost one is left alone."""

from dataclasses import dataclass, replace

FAULTS_BEFORE_QUARANTINE = 3
FIRST_QUARANTINE_SECONDS = 30
LONGEST_QUARANTINE_SECONDS = 1800
LONGEST_RETRY_SECONDS = 20


@dataclass(frozen=True)
class FaultHistory:
    """Faults and quarantines since the device last did real work well."""

    faults: int = 0
    quarantines: int = 0
    until: float = 0.0
    last_fault: str = ""

    def is_quarantined(self, now: float) -> bool:
        return now < self.until


def after_fault(history: FaultHistory, text: str, now: float) -> FaultHistory:
    """A device that fails again straight after its quarantine goes back for twice as long."""
    if history.is_quarantined(now):
        return history
    history = replace(history, faults=history.faults + 1, last_fault=text)
    if history.faults < FAULTS_BEFORE_QUARANTINE:
        return history
    seconds = min(FIRST_QUARANTINE_SECONDS * 2**history.quarantines, LONGEST_QUARANTINE_SECONDS)
    return replace(history, quarantines=history.quarantines + 1, until=now + seconds)


def after_success(history: FaultHistory, now: float) -> FaultHistory:
    return history if history.is_quarantined(now) else FaultHistory()


def retry_seconds(failures: int) -> float:
    return float(min(2 ** min(failures - 1, 10), LONGEST_RETRY_SECONDS))
