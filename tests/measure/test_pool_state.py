from farm.host.background import spawn
from farm.measure.pool_state import PoolLedger


def test_jobs_are_unserved_only_while_no_session_is_open():
    ledger = PoolLedger()
    ledger.jobs_waited(1)
    with ledger.holding("s"):
        ledger.jobs_waited(10)
    ledger.jobs_waited(2)
    assert ledger.unserved == 3
    ledger.job_ran()
    assert ledger.unserved == 0


def test_the_wait_for_the_cores_adds_up_across_leases_until_they_are_had():
    ledger = PoolLedger()
    ledger.lease_granted("pi")
    ledger.cores_awaited(10)
    ledger.lease_ended("pi")
    ledger.lease_granted("pi")
    ledger.cores_awaited(10)
    assert (ledger.leases, ledger.locked_out) == ({"pi": 1}, 20)
    ledger.cores_taken()
    assert ledger.locked_out == 0


def test_the_first_trouble_is_the_one_kept():
    ledger = PoolLedger()
    ledger.device_failed("pi", OSError("no space"))
    ledger.device_failed("phone", OSError("unplugged"))
    assert ledger.first_trouble == "pi: no space"


def test_no_threads_event_is_lost():
    ledger = PoolLedger()

    def note_many():
        for _ in range(5000):
            ledger.lease_granted("pi")

    for thread in [spawn(note_many) for _ in range(4)]:
        thread.result()
    assert ledger.leases == {"pi": 20000}
