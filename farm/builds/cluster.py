"""Build workers on a Dask cluster. Only arguments and results travel: no files are shared."""

import contextlib
import functools
import importlib.metadata
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from farm.builds.pool import BuildPool
from farm.builds.worker import WorkFailed, describe
from farm.errors import FarmError, InputError
from farm.host import cores, disk, faults
from farm.host.closing import Closing

T = TypeVar("T")

PACKAGES = ("tvm-farm", "apache-tvm", "apache-tvm-ffi")
CONNECT_TIMEOUT = 20.0
CENSUS_INTERVAL = 2.0


class ClusterPool(Closing):
    """A build pool on a Dask cluster.

    What the cluster fails to deliver is built by `fallback`, which settles who is to blame.
    """

    def __init__(self, address: str, fallback: BuildPool) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError(
                'a build cluster needs Dask. In the checkout, run: pip install ".[dask]"'
            ) from None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        self._fallback = fallback
        self._versions = _versions()
        self._threads, self._counted = 0, -CENSUS_INTERVAL
        try:
            self._client = distributed.Client(
                address, timeout=CONNECT_TIMEOUT, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise FarmError(
                f"cannot reach the build cluster at {address}: {error}. "
                "Start it with `dask scheduler`, or leave out the build cluster."
            ) from None
        try:
            self._check_workers()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._client.close(timeout=1)

    @property
    def width(self) -> int:
        return self._cluster_threads() or self._fallback.width

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float) -> T:
        try:
            reply: T = self._delegate(function, arguments, timeout)
        except Exception:  # Dask has an error for each way to lose a worker or the scheduler.
            return self._fallback.call(function, *arguments, timeout=timeout)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _delegate(self, function: Callable[..., Any], arguments: Any, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        if not self._cluster_threads():
            raise TimeoutError
        # One opaque callable, so that Dask doesn't take the arguments apart.
        work = functools.partial(_work, self._versions, function, arguments)
        future = self._client.submit(work, pure=False)
        try:
            while time.monotonic() < deadline and self._cluster_threads():
                with contextlib.suppress(TimeoutError):
                    return future.result(timeout=CENSUS_INTERVAL)
            raise TimeoutError
        finally:
            future.release()

    def _cluster_threads(self) -> int:
        if time.monotonic() - self._counted > CENSUS_INTERVAL:
            self._counted = time.monotonic()
            threads = 0
            if self._client.status == "running":
                with contextlib.suppress(Exception):
                    threads = sum(self._client.nthreads(callback_timeout=10).values())
            self._threads = threads
        return self._threads

    def _check_workers(self) -> None:
        for package, ours in self._versions.items():
            # The standard library's function, since a worker may have no farm.
            answers = self._client.run(importlib.metadata.version, package, on_error="return")
            for worker, theirs in answers.items():
                if theirs != ours:
                    found = theirs if isinstance(theirs, str) else "none"
                    raise _mismatch(f"build worker {worker}", package, found, ours)


def _work(versions: dict[str, str], function: Callable[..., Any], arguments: Any) -> Any:
    for package, found in _versions().items():  # The worker may have joined later.
        if found != versions[package]:
            return _mismatch("a build worker", package, found, versions[package])
    try:
        with disk.writing_to(disk.temporary_folder()), cores.working():
            return function(*arguments)
    except faults.HOST_ERRORS:
        raise
    except Exception as error:
        return WorkFailed(describe(error))


def _versions() -> dict[str, str]:
    return {package: importlib.metadata.version(package) for package in PACKAGES}


def _mismatch(worker: str, package: str, found: str, wanted: str) -> FarmError:
    return FarmError(
        f"{worker} has {package} {found}, and this machine {wanted}. "
        "Install the same version of farm on every worker."
    )
