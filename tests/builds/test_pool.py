import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from farm.builds.pool import LocalPool
from farm.builds.worker import WorkFailed
from farm.errors import FarmError
from farm.host.background import Stopped, spawn
from tests.support.processes_of_run import assert_none_left, until


@pytest.fixture
def pool():
    with LocalPool(2, preload=()) as pool:
        yield pool
    assert_none_left()


def test_workers_are_kept_unless_retired(pool):
    first = pool.call(os.getpid, timeout=60)
    assert first == pool.call(os.getpid, timeout=60, retire=True) != os.getpid()
    assert pool.call(os.getpid, timeout=60) != first


def test_calls_that_cannot_wait_in_line_share_one_worker(pool):
    calls = [spawn(lambda: pool.call(os.getpid, timeout=60, at_once=True)) for _ in range(8)]
    assert len({call.result() for call in calls}) == 1


def test_an_error_is_the_calls_fault(pool):
    with pytest.raises(WorkFailed, match="ValueError: invalid literal"):
        pool.call(int, "x", timeout=60)


def test_a_full_disk_is_the_hosts_fault(pool):
    with pytest.raises(FarmError, match="No space left"):
        pool.call(Path("/dev/full").write_bytes, b"x", timeout=60)


def test_a_call_that_always_kills_its_worker_is_blamed(pool):
    with pytest.raises(WorkFailed, match="crashed"):
        pool.call(signal.raise_signal, signal.SIGKILL, timeout=60)
    assert pool.call(abs, -1, timeout=60) == 1


def test_an_endless_call_is_ended(pool):
    with pytest.raises(WorkFailed, match="took more than"):
        pool.call(time.sleep, 600, timeout=0.2)


def test_killing_every_worker_and_their_parent_costs_a_retry(pool):
    os.killpg(pool.call(os.getpgrp, timeout=60), signal.SIGKILL)
    assert pool.call(abs, -1, timeout=60) == 1


def test_closing_ends_calls(pool, tmp_path):
    script = f"import time; open({str(tmp_path / 'begun')!r}, 'w'); time.sleep(600)"
    call = spawn(lambda: pool.call(exec, script, timeout=600))
    until((tmp_path / "begun").exists)
    pool.close()
    assert isinstance(call.exception(60), Stopped)


def test_a_call_at_once_does_not_wait_for_a_slot(tmp_path):
    script = f"import time; open({str(tmp_path / 'begun')!r}, 'w'); time.sleep(600)"
    with LocalPool(1, preload=()) as pool:
        busy = spawn(lambda: pool.call(exec, script, timeout=600))
        until((tmp_path / "begun").exists)
        in_line = spawn(lambda: pool.call(abs, -1, timeout=60))
        assert spawn(lambda: pool.call(abs, -2, timeout=60, at_once=True)).result(60) == 2
        assert not busy.done() and not in_line.done()
    assert_none_left()


def test_busy_workers_die_with_their_killed_owner(tmp_path):
    work = "import time; open('begun', 'w'); time.sleep(600)"
    script = f"from farm.builds.pool import *; LocalPool(1, ()).call(exec, {work!r}, timeout=600)"
    with subprocess.Popen([sys.executable, "-c", script]) as owner:
        until((tmp_path / "begun").exists)
        owner.kill()
    assert_none_left()
    assert not list(Path(os.environ["TMPDIR"]).glob("farm-workers-*"))


def test_a_crash_is_told_by_its_error_and_warnings_go_nowhere(pool, capfd):
    warning = b"[12:00:00] llvm_instance.cc:1: Warning: some error may follow\n"
    assert pool.call(os.write, 2, warning, timeout=60) == len(warning)
    words = b"LLVM ERROR: Cannot select\n" + warning
    with pytest.raises(WorkFailed, match=r"crashed.*: LLVM ERROR: Cannot select$"):
        pool.call(exec, f"import os; os.write(2, {words!r}); os._exit(1)", timeout=60)
    assert capfd.readouterr() == ("", "")


def test_a_crash_for_want_of_room_is_the_hosts_fault(pool):
    words = b"LLVM ERROR: IO failure on output stream: No space left on device\n"
    with pytest.raises(FarmError, match="is full"):
        pool.call(exec, f"import os; os.write(2, {words!r}); os._exit(1)", timeout=60)
