"""Work in threads that never keep the process from ending."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, as_completed
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")


class Stopped(Exception):
    """Raised in work that was given up because the run is over."""


def start(function: Callable[..., None], *arguments: object, name: str) -> None:
    """For work that nobody waits for. What it raises is printed, not lost in a future."""
    threading.Thread(target=function, args=arguments, name=name, daemon=True).start()


def spawn(function: Callable[..., T], *arguments: object) -> Future[T]:
    """For work with a result. The caller must read the future, which also holds any error."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    start(work, name=getattr(function, "__qualname__", "work"))
    return future


def for_each(function: Callable[[Item], T], items: Iterable[Item], at_once: int) -> dict[Item, T]:
    """The result for each item, in their order. A failure is raised at once, and starts no more."""
    listed, results = list(items), dict[Item, T]()
    waiting = iter(listed)

    def work() -> None:
        try:
            for item in waiting:
                results[item] = function(item)
        finally:
            list(waiting)  # leaves nothing for the other threads

    for worker in as_completed([spawn(work) for _ in listed[:at_once]]):
        worker.result()
    return {item: results[item] for item in listed}
