import os

from farm.api.results import results
from farm.coordinator.client import connect
from farm.records import Incident, IncidentKind
from farm.settings import load_settings
from farm.store.database import open_store
from tests.support import farms


def test_a_device_lost_by_an_earlier_farm_is_back_and_names_its_holder():
    with open_store() as store:
        store.add_incident(Incident(IncidentKind.LOST, "here", "local", "unplugged"))
    settings = load_settings(farms.write_settings(farms.HERE | {"threads": 1}))
    with connect(settings, ["local"]) as farm:
        with farms.open_session(farm, "local"):
            assert farms.wait_for_state(farm, "here", "busy").holder == os.getpid()
        assert farms.wait_for_state(farm, "here", "ready").holder is None
        farms.wait_for(lambda: len(results().incidents) > 1)
    assert [(each.kind, each.is_open) for each in results().incidents] == [
        ("back", False),
        ("lost", False),
    ]
