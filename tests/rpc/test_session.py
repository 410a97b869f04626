"""Our client against TVM's own server."""

import os
import signal
import socket
import threading

import numpy as np
import pytest

from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.rpc import session as rpc
from farm.rpc.vm import RemoteModel
from tests.support import networks
from tests.support.libraries import build_program
from tests.support.stock_server import stock_server


@pytest.fixture(scope="module")
def server():
    with stock_server() as started:
        yield started


@pytest.fixture
def session(server):
    with rpc.connect("127.0.0.1", server[0], "stock", threads=1, timeout=60) as session:
        yield session


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A model with two outputs: x + y and x * y."""
    folder = tmp_path_factory.mktemp("library")
    text = """g (float[2,3] x, float[2,3] y) => (float[2,3] s, float[2,3] p) {
        s = Add (x, y)  p = Mul (x, y)
    }"""
    program = lower(load_model(networks.save(folder / "m.onnx", text)))
    return build_program(program, folder / "model.so")


@pytest.mark.parametrize("value", [None, True, -7, 2**40, 0.25, "", "naïve " * 9, b"\0\1" * 99])
def test_values_come_back_unchanged(session, value):
    assert session.function("testing.echo")(value) == value


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 5), (700, 1000)])
def test_tensors_come_back_unchanged(session, shape, dtype):
    array = np.asarray(np.random.default_rng(0).integers(0, 9, shape)).astype(dtype)
    tensor = session.tensor(array.T)
    np.testing.assert_array_equal(session.read(tensor), array.T, strict=True)
    session.free(tensor)


@pytest.mark.parametrize("size", [2, 3, 1000])
def test_fill_reaches_the_last_element(session, size):
    tensor = session.empty([size], "float32")
    session.fill(tensor, np.array([1.0, 2.0, 3.0]))
    np.testing.assert_array_equal(session.read(tensor), np.resize([1, 2, 3], size))


def test_a_large_upload_arrives_whole(session, tmp_path):
    content = np.random.default_rng(0).bytes(3_500_000)
    (tmp_path / "file").write_bytes(content)
    session.upload("file", tmp_path / "file")
    assert session.function("tvm.rpc.server.download")("file") == content


def test_a_model_runs_and_is_timed(session, library):
    x, y = np.random.default_rng(0).random((2, 2, 3), np.float32)
    model = RemoteModel(session, library)
    np.testing.assert_allclose(model.run([x, y]), [x + y, x * y])
    samples = model.time(number=2, repeat=3)
    assert len(samples) == 3
    assert min(samples) > 0


def test_an_error_leaves_the_session_usable(session):
    with pytest.raises(rpc.RemoteError, match=r"farm-0\.so"):
        session.load(b"not a library")
    with pytest.raises(rpc.RemoteError, match="no function absent"):
        session.function("absent")
    assert session.function("runtime.NumThreads")() == 1


def test_another_thread_count_is_refused(server):
    with pytest.raises(rpc.ThreadMismatch, match="TVM_NUM_THREADS=2"):
        rpc.connect("127.0.0.1", server[0], "stock", threads=2, timeout=60)


def test_a_wrong_key_is_refused(server):
    with pytest.raises(rpc.SessionLost, match="refused the session's key"):
        rpc.connect("127.0.0.1", server[0], "other", timeout=60)


def test_a_frozen_server_times_out():
    with (
        stock_server() as (port, group),
        rpc.connect("127.0.0.1", port, "stock", timeout=60) as session,
    ):
        echo = session.function("testing.echo")
        os.killpg(group, signal.SIGSTOP)
        with pytest.raises(rpc.SessionTimeout):
            while True:  # Stopping takes a moment.
                echo(1, timeout=0.3)


def test_a_closed_connection_is_a_lost_session():
    ours, theirs = socket.socketpair()
    threading.Timer(0.1, theirs.close).start()
    with pytest.raises(rpc.SessionLost, match="connection was lost"):
        rpc.RpcSession(ours, timeout=60)
