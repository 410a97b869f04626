"""The dashboard on a free loopback port, with a made-up coordinator behind it."""

import asyncio
import contextlib
from concurrent.futures import Future, ThreadPoolExecutor

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application

from farm.report.dashboard import routes


def live_state(name="pi", reason=None):
    device = {"name": name, "key": "rpi5", "state": "ready", "reason": reason, "temperature": 48.5}
    job = {"model": name, "key": "rpi5", "device_class": "pi-1", "phase": "searching", "trials": 17}
    return {
        "tracker": "127.0.0.1:9190",
        "devices": [device],
        "jobs": [job | {"estimated_ms": None, "seconds_left": 130.0, "state": "active", "pid": 1}],
    }


@contextlib.contextmanager
def serving(live):
    """Gives the port. `live` may be changed meanwhile."""
    (listener,) = bind_sockets(0, "127.0.0.1")
    stop = Future()

    async def serve():
        server = HTTPServer(Application(routes(lambda: live, "farm.test")))
        server.add_socket(listener)
        await asyncio.wrap_future(stop)
        server.stop()
        await server.close_all_connections()

    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(asyncio.run, serve())
        try:
            yield listener.getsockname()[1]
        finally:
            stop.set_result(None)
            served.result()
