import functools

from farm.host.background import spawn
from farm.measure.pool_state import (
    CoresAwaited,
    CoresTaken,
    DeviceFailed,
    JobRan,
    JobsWaited,
    LeaseEnded,
    LeaseGranted,
    PoolLedger,
    PoolState,
    SessionClosed,
    SessionOpened,
    after,
)


def state_after(*events):
    return functools.reduce(after, events, PoolState())


def test_jobs_are_unserved_only_while_no_session_is_open():
    events = JobsWaited(1), SessionOpened("s"), JobsWaited(10), SessionClosed("s"), JobsWaited(2)
    assert state_after(*events).unserved == 3
    assert state_after(*events, JobRan()).unserved == 0


def test_the_wait_for_the_cores_adds_up_across_leases_until_they_are_had():
    events = (
        LeaseGranted("pi"),
        CoresAwaited(10),
        LeaseEnded("pi"),
        LeaseGranted("pi"),
        CoresAwaited(10),
    )
    assert state_after(*events) == PoolState(leases={"pi": 1}, locked_out=20)
    assert state_after(*events, CoresTaken()).locked_out == 0


def test_the_first_trouble_is_the_one_kept():
    state = state_after(DeviceFailed("pi", "no space"), DeviceFailed("phone", "unplugged"))
    assert state.first_trouble == "pi: no space"


def test_no_threads_event_is_lost():
    ledger = PoolLedger()

    def note_many():
        for _ in range(5000):
            ledger.note(LeaseGranted("pi"))

    for thread in [spawn(note_many) for _ in range(4)]:
        thread.result()
    assert ledger.state.leases == {"pi": 20000}
