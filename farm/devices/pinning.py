"""Keeps the Python server's threads on their cores, as session.cc does for the agent.

TVM doesn't tell when its own pinning fails, and a pin can be lost at any time.
"""

import ctypes
import os
import time
from collections.abc import Callable, Sequence

_PIN_SECONDS = 2.0
_Task = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class Pins:
    """The cores that TVM's threads are held to.

    One core for each thread or, where there are more cores than threads, all for each.
    """

    def __init__(self, runtime: ctypes.CDLL, threads: int, cpus: Sequence[int]) -> None:
        self._launch = runtime.TVMBackendParallelLaunch
        self._current_core = ctypes.CDLL(None).sched_getcpu
        self._cores = [{cpu} for cpu in cpus] if len(cpus) == threads else [set(cpus)] * threads

    def call(self, function: Callable[..., object], *arguments: object) -> object:
        """The function's result, or the miss before or after it."""
        if miss := self.pin():
            return miss
        result = function(*arguments)
        return self._on_each_thread(self._check_this_thread) or result

    def pin(self) -> str:
        # It doesn't sleep between attempts, since load is what wakes a core.
        deadline = time.monotonic() + _PIN_SECONDS
        while (miss := self._on_each_thread(self._pin_this_thread)) and time.monotonic() < deadline:
            pass
        return miss

    def _on_each_thread(self, step: Callable[[set[int]], str]) -> str:
        misses = [""] * len(self._cores)

        def task(thread: int, *_: object) -> int:
            misses[thread] = step(self._cores[thread])
            return 0

        self._launch(_Task(task), None, len(misses))
        return next(filter(None, misses), "")

    def _pin_this_thread(self, cores: set[int]) -> str:
        try:
            os.sched_setaffinity(0, cores)
        except OSError as error:
            return f"a thread can't be pinned to {_name(cores)}: {error.strerror}"
        return self._check_this_thread(cores)

    def _check_this_thread(self, cores: set[int]) -> str:
        if (cpu := self._current_core()) >= 0 and cpu not in cores:
            return f"a thread ran on core {cpu}, not on {_name(cores)}"
        return (
            "" if os.sched_getaffinity(0) <= cores else f"a thread lost its pin to {_name(cores)}"
        )


def _name(cores: set[int]) -> str:
    return f"core {min(cores)}" if len(cores) == 1 else "its cores"
