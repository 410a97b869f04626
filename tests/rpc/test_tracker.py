"""TVM's tracker with farm's scheduler, over real sockets."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from farm.rpc.access import Listener
from farm.rpc.tracker import TrackerCode, TrackerConnection, request_device
from farm.rpc.tracker_queue import Listing, Request, Selector, in_turn, parse_selector
from farm.rpc.tracker_server import Presence, Tracker
from farm.settings import Address
from tests.support.farms import wait_for


class Bench:
    """A tracker whose servers are known by their ports."""

    def __init__(self):
        self.listings = {1: Listing("a", "big", False), 2: Listing("b", "small", False)}
        self.presence = {}
        self.listener = Listener(Address("127.0.0.1", 0))
        self.address = self.listener.getsockname()
        self.connections = contextlib.ExitStack()

    def listing(self, key, server):
        return self.listings.get(server[1])

    def seen(self, key, server, presence, holder=None):
        self.presence[server[1]] = presence

    async def start(self):
        self.tracker = Tracker(self.listener, self)

    def offer(self, port):
        connection = self.connections.enter_context(TrackerConnection(self.address))
        connection.call(TrackerCode.PUT, "k", [port, f"k:{port}"], None)
        return connection

    def request(self, timeout=60, **wishes):
        grant = request_device(self.address, "k", timeout=timeout, **wishes)
        return grant and grant.device


@pytest.fixture
def bench():
    bench = Bench()
    bench.loop = asyncio.new_event_loop()
    bench.loop.run_until_complete(bench.start())
    thread = threading.Thread(target=bench.loop.run_forever)
    thread.start()
    with bench.connections:
        yield bench
    bench.loop.call_soon_threadsafe(bench.tracker.stop)
    thread.join()


def pending(bench):
    with TrackerConnection(bench.address) as tracker:
        return tracker.call(TrackerCode.SUMMARY)[1]["queue_info"].get("k", {}).get("pending", 0)


def test_a_request_can_name_a_device_or_a_class(bench):
    bench.offer(1), bench.offer(2)
    assert bench.request(device_class="small") == "b"
    assert bench.request(0.1, device="b") is None
    assert bench.request(device="a") == "a"
    wait_for(lambda: bench.presence == {1: Presence.TAKEN, 2: Presence.TAKEN})


def test_a_withheld_device_goes_only_to_its_health_check(bench):
    bench.listings[1] = Listing("a", "big", withheld=True)
    bench.offer(1)
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(bench.request)
        wait_for(lambda: pending(bench) == 1)
        assert bench.request(device="a", for_check=True) == "a"
        bench.offer(1)
        bench.listings[1] = Listing("a", "big", withheld=False)
        bench.loop.call_soon_threadsafe(bench.tracker.reschedule)
        assert patient.result() == "a"


def test_an_unlisted_server_goes_only_to_stock_clients(bench):
    bench.offer(3)
    assert bench.request(0.1) is None
    with TrackerConnection(bench.address) as stock:
        assert stock.call(TrackerCode.REQUEST, "k", "", 1) == [0, ["127.0.0.1", 3, "k:3"]]


def test_a_server_on_every_interface_is_granted_at_the_address_the_client_used(bench):
    with TrackerConnection(bench.address) as server:
        server.call(TrackerCode.PUT, "k", [1, "k:1"], "0.0.0.0")
        assert request_device(bench.address, "k", timeout=60).host == "127.0.0.1"


def test_requests_and_offers_end_with_their_connections(bench):
    assert bench.request(0.1) is None
    wait_for(lambda: pending(bench) == 0)
    bench.offer(1).__exit__()
    wait_for(lambda: bench.presence[1] is Presence.GONE)
    assert bench.request(0.1) is None


def test_a_burst_of_64_requests_gets_64_different_devices(bench):
    bench.listings = {port: Listing(str(port), "big", False) for port in range(1, 65)}
    with ThreadPoolExecutor(64) as pool:
        granted = [pool.submit(bench.request) for _ in range(64)]
        for port in bench.listings:
            bench.offer(port)
        assert len({each.result() for each in granted} - {None}) == 64


def test_a_tracker_that_is_gone_is_an_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError):
            request_device(unused.getsockname(), "k", timeout=1)


def test_priority_rises_with_waiting_and_nobody_starves():
    modest = Request(None, priority=1, since=0)
    assert in_turn([modest, Request(None, 2, since=1)], now=1)[0] is not modest
    assert in_turn([modest, Request(None, 2, since=6)], now=6)[0] is modest
    assert in_turn([modest, Request(None, 1000, since=15)], now=15)[0] is modest
    assert in_turn([modest, Request(Selector(for_check=True), 1, since=99)], now=99)[1] is modest


@pytest.mark.parametrize("user", ["", "alice", "7", "[]", '{"other": 1}', None])
def test_a_stock_clients_user_field_is_no_selector(user):
    assert parse_selector(user) is None
