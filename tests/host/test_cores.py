import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from farm.host import cores, waiting
from farm.host.background import Stopped, spawn
from tests.support.processes_of_run import until

HOLD = "from farm.host import cores\nwith cores.{}():\n print(flush=True)\n input()"


def holder(kind):
    command = [sys.executable, "-c", HOLD.format(kind)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def enter(turn):
    with turn:
        return True


def test_timing_waits_for_another_process_to_compile_but_not_for_a_dead_one():
    with holder("working") as process:
        assert enter(cores.working())
        with pytest.raises(cores.CoresBusy, match="suspended"):
            enter(cores.timing(until=time.monotonic() + 0.1))
        process.kill()
    assert enter(cores.timing())


def test_compiling_waits_for_another_process_to_time():
    stop = threading.Event()
    threading.Timer(0.1, stop.set).start()
    with holder("timing") as process:
        with pytest.raises(Stopped):
            enter(cores.working(stop))
        process.kill()


@pytest.mark.parametrize(("held", "wanted"), [("timing", "working"), ("working", "timing")])
def test_a_suspended_holder_is_named_and_given_up_on(held, wanted, caplog):
    with holder(held) as process, waiting.limited_to(0):
        try:
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(cores.CoresBusy, match=f"kill -CONT {process.pid}"):
                enter(getattr(cores, wanted)())
        finally:
            process.kill()
    assert f"cores, held by farm process {process.pid}, which is suspended" in caplog.text


def test_a_holder_at_work_is_named_and_waited_for(caplog):
    with holder("timing") as process, waiting.limited_to(0):
        build = spawn(enter, cores.working())
        until(lambda: f"held by farm process {process.pid}." in caplog.text)
        process.kill()
        assert build.result(60)


def test_a_waiting_device_goes_before_later_builds():
    order = []

    def take(turn, name):
        with turn:
            order.append(name)

    def gate_is_open():
        stop = threading.Event()
        stop.set()
        return spawn(enter, cores.working(stop)).exception(60) is None

    with cores.working():
        device = spawn(take, cores.timing(), "timing")
        while gate_is_open():
            time.sleep(0.01)
        build = spawn(take, cores.working(), "building")
    device.result(60), build.result(60)
    assert order == ["timing", "building"]


def test_the_timing_thread_may_work_between_timings():
    with cores.timing():
        assert enter(cores.working())


@pytest.mark.skipif(cores.available() < 2, reason="needs two cores")
def test_children_stay_off_reserved_cores():
    before = os.sched_getaffinity(0)
    show = [sys.executable, "-c", "import os; print(*os.sched_getaffinity(0))"]
    with cores.avoiding([max(before)]):
        assert set(map(int, subprocess.check_output(show).split())) == before - {max(before)}
    assert os.sched_getaffinity(0) == before
