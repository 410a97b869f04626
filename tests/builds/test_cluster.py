"""Compiling on a real Dask cluster, on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from farm.api.tuning import tune
from farm.builds import cluster
from farm.builds.builder import LibraryBuilder
from farm.builds.cluster import ClusterPool
from farm.builds.pool import LocalPool
from farm.builds.worker import WorkFailed
from farm.errors import FarmError
from tests.support.networks import small_cnn
from tests.support.processes_of_run import assert_none_left
from tests.support.tuning import HERE, assert_unharmed, before_call, write_settings

pytestmark = pytest.mark.slow

SCHEDULER = """
import asyncio, distributed

async def main():
    async with distributed.Scheduler(
        host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0"
    ) as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()

asyncio.run(main())
"""
WORKER = """
import asyncio, distributed, sys

async def main():
    async with distributed.Worker(
        sys.argv[1], host="127.0.0.1", dashboard_address="127.0.0.1:0", nthreads=1, memory_limit=0
    ) as worker:
        print(flush=True)
        await worker.finished()

asyncio.run(main())
"""


@contextlib.contextmanager
def started(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def test_a_run_compiles_on_the_cluster_and_outlives_a_worker(tmp_path, monkeypatch):
    model = small_cnn(tmp_path / "small.onnx")
    write_settings(HERE)
    with (
        started(SCHEDULER) as (_, address),
        started(WORKER, address) as (doomed, _),
        started(WORKER, address),
    ):
        pending = before_call(monkeypatch, LibraryBuilder, "link", {4: doomed.kill})
        built_here, call = [], LocalPool.call

        def noting(pool, function, *arguments, **options):
            built_here.append(function.__name__)
            return call(pool, function, *arguments, **options)

        monkeypatch.setattr(LocalPool, "call", noting)
        assert_unharmed(tune(model, trials=12, build_cluster=address), model, 12)
    assert not pending
    assert set(built_here) <= {"model", "packed_inputs"}  # which are too large to send
    assert_none_left()


def test_blame_versions_and_a_cluster_that_goes_away(monkeypatch):
    with (
        started(SCHEDULER) as (scheduler, address),
        started(WORKER, address) as (worker, _),
        LocalPool(1, preload=()) as local,
    ):
        with monkeypatch.context() as patch:
            patch.setattr(cluster, "_versions", lambda: {"apache-tvm": "0.1"})
            with pytest.raises(FarmError, match=r"has apache-tvm 0\.27\S*, and this machine 0\.1"):
                ClusterPool(address, local)
        with ClusterPool(address, local) as pool:
            assert pool.call(os.getpid, timeout=60) == worker.pid
            assert psutil.CONN_LISTEN not in {
                each.status for each in psutil.Process().net_connections()
            }
            with pytest.raises(WorkFailed, match="invalid literal"):
                pool.call(int, "x", timeout=60)
            with pytest.raises(WorkFailed, match="crashed"):
                pool.call(signal.raise_signal, signal.SIGKILL, timeout=60)
            scheduler.kill()
            assert pool.call(abs, -1, timeout=60) == 1


def test_an_absent_cluster_is_named(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(FarmError, match="cannot reach the build cluster"):
            ClusterPool(f"127.0.0.1:{closed.getsockname()[1]}", None)
