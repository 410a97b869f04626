"""What the coordinator writes to the database. It carries on if that fails."""

import logging
import math
import threading
from collections.abc import Callable

from farm.errors import FarmError
from farm.host import paths
from farm.ir.target import DeviceClass
from farm.records import Incident, IncidentKind

_log = logging.getLogger(__name__)
_one_incident_at_a_time = threading.Lock()


def class_saver() -> Callable[[DeviceClass, str], None]:
    """With its class in the database, `farm build` needs no device."""
    from farm.store.database import open_store

    saved: set[tuple[DeviceClass, str]] = set()
    lock = threading.Lock()

    def save(device_class: DeviceClass, key: str) -> None:
        try:
            with lock:
                if (device_class, key) not in saved:
                    with open_store() as store:
                        store.save_class(device_class, key)
                    saved.add((device_class, key))
        except FarmError as error:
            _log.warning("class %s was not saved: %s", device_class.id, error)

    return save


def save_incident(incident: Incident) -> None:
    """In a thread of its own, since the database may be locked. Only a lost device is back."""

    def save() -> None:
        from farm.store import history
        from farm.store.database import open_store

        try:
            with _one_incident_at_a_time, open_store() as store:
                earlier = [
                    each.kind
                    for each in history.incidents(store.db, (-math.inf, incident.created))
                    if (each.subject, each.key) == (incident.subject, incident.key)
                    and each.kind is not IncidentKind.FAILED_START
                    and not each.imported
                ]
                if incident.kind is IncidentKind.LOST or earlier[-1:] == [IncidentKind.LOST]:
                    store.add_incident(incident)
        except (FarmError, OSError) as error:
            _log.warning("the history of %s was not saved: %s", incident.subject, error)

    if paths.database().exists():  # A command that stores nothing shouldn't leave one behind.
        threading.Thread(target=save, name="incident", daemon=True).start()
