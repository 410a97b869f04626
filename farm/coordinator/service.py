"""The coordinator: one process with the tracker, the supervisors, control and the dashboard."""

import asyncio
import contextlib
import errno
import logging
import os
import signal
import socket
import threading
from collections.abc import Set
from functools import partial

import psutil

from farm.coordinator import saving, state
from farm.coordinator.control import LINE_LIMIT, Control
from farm.coordinator.registry import DeviceRegistry
from farm.coordinator.supervision import SupervisorContext
from farm.devices.local import shared_cpus
from farm.errors import FarmError
from farm.rpc.access import Listener, user_ids
from farm.rpc.tracker_server import Tracker
from farm.settings import Address, Settings
from farm.settings.values import Ports
from farm.version import __version__

_log = logging.getLogger(__name__)


async def serve(settings: Settings, is_up: bool, starter: socket.socket) -> None:
    """`is_up` marks the coordinator of `farm up`. `starter` is its first client's connection."""
    os.sched_setaffinity(0, shared_cpus(settings))
    users = user_ids(settings.users)
    if is_up:
        tracker_socket = _listen(settings.tracker, users, "tracker")
        web_socket = _listen(settings.dashboard, users, "dashboard") if settings.dashboard else None
    else:
        tracker_socket, web_socket = _any_tracker(settings, users), None
    address = tracker_socket.address
    sockets = state.make_socket_folder()
    born = state.seconds_after_boot(psutil.Process())
    published = state.Published(os.getpid(), born, str(address), str(sockets))
    state.publish(published)

    loop = asyncio.get_running_loop()
    on_class = saving.class_saver() if is_up else lambda *_: None
    open_port = partial(_device_port, address.host, settings.device_ports if is_up else None, users)
    context = SupervisorContext(settings, address, sockets, threading.Event(), on_class, open_port)

    def reschedule() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(tracker.reschedule)

    registry = DeviceRegistry(context, reschedule)
    tracker = Tracker(tracker_socket, registry)
    description = {
        "version": __version__,
        "is_up": is_up,
        "tracker": str(address),
        "dashboard": str(web_socket.address) if web_socket else None,
        "settings": settings.model_dump(mode="json", exclude_unset=True),
    }
    control = Control(registry, description)
    if web_socket and settings.dashboard:
        _serve_dashboard(web_socket, settings.dashboard.host, control)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, control.finished.set)
    server = await asyncio.start_unix_server(
        control.serve, published.control_socket, limit=LINE_LIMIT
    )
    streams = await asyncio.open_unix_connection(sock=starter.dup(), limit=LINE_LIMIT)
    starter.close()
    first_client = asyncio.create_task(control.serve(*streams, is_starter=True))
    _log.info("started; the tracker is at %s", address)
    registry.start(settings.keys if is_up else ())
    await control.finished.wait()
    server.close()
    first_client.cancel()
    await asyncio.to_thread(registry.stop)
    _log.info("stopped")


def _listen(address: Address, users: Set[int], setting: str) -> Listener:
    try:
        return Listener(address, users)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise FarmError(
            f"The {setting} can't listen on {address}: {cause}. End what uses that address, or "
            f"change `{setting}:` in the settings."
        ) from None


def _any_tracker(settings: Settings, users: Set[int]) -> Listener:
    """A free port, unless there are external servers, which know only the configured one."""
    if any(device.via == "external" for device in settings.devices):
        with contextlib.suppress(OSError):
            return Listener(settings.tracker, users)
    return Listener(Address("127.0.0.1", 0), users)


def _device_port(host: str, ports: Ports | None, users: Set[int]) -> Listener:
    """The first of `ports` that is free, or without them any."""
    for port in range(ports.first, ports.last + 1) if ports else [0]:
        try:
            return Listener(Address(host, port), users)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise FarmError(f"It can't have port {port} of {host}: {error.strerror}") from None
    raise FarmError(f"No port in {ports} is free. Widen `device_ports:` in the settings.")


def _serve_dashboard(listener: socket.socket, host: str, control: Control) -> None:
    from tornado.httpserver import HTTPServer
    from tornado.web import Application

    from farm.report.dashboard import routes

    listener.setblocking(False)
    logging.getLogger("tornado.access").setLevel(logging.WARNING)
    HTTPServer(Application(routes(control.live, host))).add_socket(listener)
