import contextlib
import functools
import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from farm.host import paths
from farm.records import Night, layer_choices
from farm.records.layer_choices import LayerChoice
from farm.store.database import open_store
from tests.support import farms, firefox, networks
from tests.support.dashboard import live_state, serving
from tests.support.records import (
    BIG,
    HOSTILE,
    MARCH,
    NET,
    PI,
    SMALL,
    add_int8_run,
    add_night,
    add_run,
    comparison,
    name_layers,
    selection,
)
from tests.support.tools import require

pytestmark = pytest.mark.slow
PATIENCE_MS = 120_000
LIKE_SAFARI_16 = "delete Map.groupBy; delete Object.groupBy"
VISIBLE = HOSTILE.partition(" \x1b")[0]
# For tests that mostly wait, and whose pages the others cover.
in_one_browser = pytest.mark.parametrize("browser", ["chromium"], indirect=True)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Each browser starts once, when it is first needed."""
    expect.set_options(timeout=PATIENCE_MS)

    @functools.cache
    def start(name):
        if name == "firefox":
            launched = firefox.launch(driver, require("firefox-esr"), tmp_path_factory.mktemp(name))
        else:
            launched = driver.chromium.launch(
                executable_path=require("chromium"), args=["--disable-gpu", "--disable-quic"]
            )
        return browsers.enter_context(contextlib.closing(launched))

    with sync_playwright() as driver, contextlib.ExitStack() as browsers:
        yield start


@pytest.fixture(params=["chromium", "firefox"])
def browser(request, launch):
    return launch(request.param)


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test on any console error or request to another place.

    One that `may_fail` is let off the browser's complaints. `script` runs before the page's own.
    """
    complaints, pages = [], []

    def open_page(url, width=1200, scheme="dark", may_fail=False, script="", **options):
        viewport = {"width": width, "height": 900}
        page = browser.new_page(viewport=viewport, color_scheme=scheme, **options)
        pages.append(page)
        page.set_default_timeout(PATIENCE_MS)
        if not may_fail:
            page.on("pageerror", complaints.append)
            page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
        place = url.partition("#")[0]
        page.on("request", lambda sent: sent.url.startswith(place) or complaints.append(sent.url))
        if script:
            page.add_init_script(script)
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []


@pytest.fixture
def history(store):
    phone = replace(PI, id="phone-1", description=HOSTILE)
    for day, latency in enumerate([11.0, 10.0, 10.1, 12.0]):
        run = add_run(store, latency, day)
    store.add(Night(run.id, "net", 12.0, 10.0, None, True, (HOSTILE,)))
    add_run(store, model=replace(NET, name=HOSTILE, digest="b"), of=phone, key="a", device=HOSTILE)
    add_run(store, model=replace(NET, name="zero", digest="c"), error=HOSTILE)


def report(cli, *flags):
    cli("report", "--html", "report.html", *flags)
    return Path("report.html").absolute().as_uri()


def wait_for_charts(page, count):
    page.wait_for_function(
        "count => Bokeh.documents.length == count && Bokeh.documents.every(one => one.is_idle)",
        arg=count,
    )
    expect(page.locator(".chart:visible .bk-Figure")).to_have_count(count)


@pytest.mark.parametrize(
    ("browser", "width", "scheme"),
    [("chromium", 1200, "light"), ("chromium", 380, "dark"), ("firefox", 1200, "dark")],
    indirect=["browser"],
)
def test_the_report_draws_its_charts_from_one_file(cli, visit, history, width, scheme):
    page = visit(report(cli), width, scheme)
    wait_for_charts(page, 3)
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width
    background = page.evaluate("() => getComputedStyle(document.body).backgroundColor")
    assert (int(background[4:].split(",")[0]) < 100) == (scheme == "dark")

    expect(page.locator(".detail:visible")).to_contain_text("20% slower than on earlier nights")
    marks = page.evaluate(
        """() => Bokeh.documents.flatMap(one => one.roots()[0].renderers)
            .filter(drawn => drawn.glyph.marker?.value == "triangle")
            .flatMap(drawn => [...drawn.data_source.data.y])"""
    )
    assert marks == [12.0]

    page.locator(".cell").first.click()
    expect(page.locator(".detail:visible h2")).to_contain_text(VISIBLE)
    wait_for_charts(page, 3)
    page.locator(".cell").last.click()
    expect(page.locator(".detail:visible")).to_contain_text("has not been timed yet")
    assert (page.title(), page.locator("img").count()) == ("farm report", 0)


def test_the_dashboard_follows_devices_jobs_and_results(visit, store):
    live = live_state(HOSTILE, reason=HOSTILE)
    with serving(live) as port:
        page = visit(f"http://127.0.0.1:{port}/", script=LIKE_SAFARI_16)
        expect(page.locator(".device .reason")).to_contain_text(VISIBLE)
        expect(page.locator("#live table")).to_contain_text("searching")
        expect(page.locator("#results")).to_contain_text("farm tune")
        live["devices"][0]["state"] = "cooling"
        add_run(store)
        expect(page.locator(".device .badge")).to_have_text("cooling")
        expect(page.locator(".cell")).to_contain_text("10.0 ms")
        wait_for_charts(page, 3)
        page.locator("select").select_option("tasks")
        expect(page.locator(".rows tbody tr")).to_have_count(2)
        assert (page.title(), page.locator("img").count()) == ("farm dashboard", 0)
        page.close()


def too_wide(page):
    """The elements that reach past the window, or would have to be scrolled sideways."""
    return page.evaluate(
        """() => [...document.querySelectorAll("body *")].filter(one => one.checkVisibility()
            && (one.getBoundingClientRect().right > innerWidth + 1
                || one.matches(".scroll, .rows") && one.scrollWidth > one.clientWidth + 1)
        ).map(one => one.outerHTML.slice(0, 80))"""
    )


def point_on_history(page, index):
    """Where the tuned curve's point is in the window."""
    page.locator(".detail:visible [data-chart=history]").scroll_into_view_if_needed()
    return page.evaluate(
        """async index => {
            const { place, chart, view } = charts.get("history");
            const { x_scale, y_scale } = (await view).frame;
            const [{ x, y }, { left, top }] = [chart.curves[1], place.getBoundingClientRect()];
            return [left + x_scale.compute(x[index]), top + y_scale.compute(y[index])];
        }""",
        index,
    )


def test_layers_are_named_in_order_and_can_be_found(cli, visit, store):
    add_run(store)
    name_layers(store)
    add_int8_run(store, 4.0, peak_memory_bytes=3_000_000, disturbed=True)
    page = visit(report(cli))
    detail = page.locator(".detail:visible")
    names = detail.locator(".rows b")
    expect(names).to_have_text(["stem + relu", "head", "block"])
    expect(detail.locator(".rows tbody tr").first.locator("td.n")).to_have_text(
        ["1", "4.00", "40.0%", "float32", "0.512", "50%"]
    )
    for text in "3.0 MB", "0.031 (tolerance 0.05)", "disturbed", "100.0% in float32", "add up to":
        expect(detail.locator(".choices tbody").last).to_contain_text(text)
    expect(detail).to_contain_text("Quantisation error is the RMS")
    expect(page.locator(".cell").last).to_contain_text("disturbed")
    detail.locator("select").select_option("slowest")
    expect(names).to_have_text(["stem + relu", "block", "head"])
    detail.locator("input").fill(" BLOCK")
    expect(names).to_have_text(["block"])
    detail.locator(".bar").nth(1).click()
    expect(detail.locator(".pointed b")).to_have_text("head")


@in_one_browser
def test_a_phone_shows_a_comparison_and_which_layers_hurt(cli, visit, store):
    layers = [LayerChoice("stem", "n0", "int8", "int8", 0.01, 0.5, True)]
    layers.append(LayerChoice(HOSTILE, "n1", "float32", "int8", 0.2, 0.1, False, "no faster"))
    add_int8_run(store, 4.0, layers=layer_choices.to_text(layers))
    store.add(comparison(notices=(HOSTILE,)))
    page = visit(report(cli), 380)
    expect(page.get_by_text("Ship farm cpu int8, 2 threads")).to_be_visible()
    expect(page.locator(".detail:visible tr", has_text="no faster")).to_contain_text(VISIBLE)
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 380
    assert page.locator("img").count() == 0


def test_the_choice_is_in_the_address(cli, visit, history):
    page = visit(report(cli))
    title = page.locator(".detail:visible h2")
    page.locator(".cell").last.click()
    page.reload()
    expect(title).to_contain_text("zero")
    expect(visit(page.url).locator(".detail:visible h2")).to_contain_text("zero")
    page.locator(".cell").first.click()
    page.evaluate("history.back()")
    expect(title).to_contain_text("zero")
    page.evaluate("history.back()")
    expect(title).to_contain_text("net on rpi5")


def test_a_new_order_starts_at_the_top_and_a_link_opens_as_it_was_left(cli, visit, store):
    for name in "abcdefghijkl":
        add_run(store, model=replace(NET, name=name, digest=name))
    add_run(store)
    nodes = {BIG.id: [[f"conv{number}"] for number in range(40)], SMALL.id: [["conv & head"]]}
    order = SMALL.id, *[BIG.id] * 40
    store.add(selection(4, nodes=nodes, call_order=order, created=MARCH + 58))
    page = visit(report(cli))
    page.locator(".cell").last.click()
    detail = page.locator(".detail:visible")
    detail.locator(".bar").last.click()
    assert detail.locator(".rows").evaluate("rows => rows.scrollTop") > 1000
    detail.locator("select").select_option("slowest")
    assert detail.locator(".rows").evaluate("rows => rows.scrollTop") == 0
    detail.locator("input").press_sequentially("v & h")

    shared = visit(page.url).locator(".detail:visible")
    expect(shared.locator("h2")).to_be_in_viewport()
    expect(shared.locator("input")).to_have_value("v & h")
    expect(shared.locator("select")).to_have_value("slowest")
    expect(shared.locator(".rows b")).to_have_text(["conv & head"])


def test_a_link_says_when_its_model_is_absent_or_retrained(cli, visit, store):
    add_night(store, 10.0, 0)
    add_run(store, model=replace(NET, name="other", digest="c"), key="android")
    page = visit(report(cli))
    page.locator(".cell").first.click()
    notice, detail = page.locator("#link-notice"), page.locator(".detail:visible")
    expect(notice).to_be_hidden()

    add_night(store, 11.0, 1, model=replace(NET, digest="b" * 64))
    report(cli, "--since", "2026-03-02")
    page.reload()
    expect(notice).to_contain_text("net has been retrained")
    expect(detail).to_contain_text("11.0")

    report(cli, "other")
    page.reload()
    expect(notice).to_contain_text("net on rpi5, which this report doesn't have")
    expect(detail).to_have_count(0)
    page.locator(".cell").click()
    expect(notice).to_be_hidden()
    expect(detail).to_contain_text("other on android")


def test_a_year_has_one_time_zone_a_lasting_mark_and_zoom(cli, visit, store, monkeypatch):
    with store.db.writing():
        for day in range(365):
            slow = day >= 360 or day % 20 == 19
            add_night(
                store,
                12.9 if slow else 10.0,
                day + 0.45,
                10.0 if day % 20 == 19 else None,
                (f"cause {day}",),
            )
    monkeypatch.setenv("TZ", "JST-9")  # where these nights are on the day after UTC's
    command = [
        sys.executable,
        "-m",
        "farm",
        "report",
        "--html",
        "report.html",
        "--until",
        "2027-03-01",
    ]
    subprocess.run(command, check=True)
    page = visit(Path("report.html").absolute().as_uri(), timezone_id="America/Los_Angeles")
    wait_for_charts(page, 3)
    expect(page.locator(".filter")).to_have_text("Only runs until 2027-03-01.")
    expect(page.locator(".cell .flag")).to_have_text("▲ 29% slower since 2027-02-24")
    expect(page.locator(".trouble")).to_contain_text(
        "since 2027-02-24 (pi-1, 4 threads): 29% slower"
    )
    expect(page.locator("#regressions a")).to_have_count(18)
    expect(page.locator("#regressions a").last).to_contain_text("cause 19")

    history = page.locator(".detail figure").last
    spot = point_on_history(page, 359)
    before = history.locator(".chart").screenshot()
    page.mouse.move(*spot)
    expect(history.locator(".readout")).to_contain_text("2027-02-24 07:48: 12.9 ms, 29% slower")
    assert history.locator(".chart").screenshot() == before

    def days():
        return page.evaluate("() => charts.get('history').plot.x_range.span") / 86_400_000

    page.mouse.down()
    page.mouse.move(spot[0] - 100, spot[1] + 30, steps=5)
    page.mouse.up()
    farms.wait_for(lambda: days() < 150, 20)
    history.get_by_text("Week").click()
    assert days() == pytest.approx(7)
    history.get_by_text("All").click()
    assert days() > 365


@pytest.mark.parametrize(
    ("browser", "width"), [("chromium", 360), ("firefox", 390)], indirect=["browser"]
)
def test_a_phone_needs_no_sideways_scrolling(browser, visit, store, history, width):
    long = "segformer_b2_cityscapes_1024x1024_fp32_simplified_v12"
    add_run(store, model=replace(NET, name=long, digest="d"), key="android-flagships", device=long)
    add_int8_run(store, 4.0, disturbed=True)
    with serving(live_state(long, reason=long)) as port:
        page = visit(f"http://127.0.0.1:{port}/", width, has_touch=True, is_mobile=True)
        can_tap = browser.browser_type.name == "chromium"  # Playwright has no taps for Firefox.
        cell = page.locator(".cell.bad").first
        (cell.tap if can_tap else cell.click)()
        wait_for_charts(page, 3)
        expect(page.locator(".detail:visible h2")).to_be_in_viewport(ratio=1)
        assert page.evaluate("() => innerWidth") == width and too_wide(page) == []
        (page.touchscreen.tap if can_tap else page.mouse.click)(*point_on_history(page, 3))
        expect(page.locator(".detail:visible .readout").last).to_contain_text("20% slower")
        page.locator(".cell", has_text="disturbed").click()
        wait_for_charts(page, 3)
        assert too_wide(page) == []
        page.close()


def test_a_refresh_keeps_the_choice_scrolling_selection_and_focus(visit, store):
    for number in range(8):
        add_run(store, of=replace(PI, id=f"pi-{number}"))
    live = live_state()
    with serving(live) as port:
        page = visit(f"http://127.0.0.1:{port}/")
        page.locator(".cell").nth(1).click()
        chosen = page.locator(".detail:visible").get_attribute("data-key")
        page.locator(".cell").nth(2).focus()
        page.evaluate(
            """() => {
                document.querySelector(".matrix").parentNode.scrollLeft = 150;
                getSelection().selectAllChildren(document.querySelector(".device b"));
                window.focused = document.activeElement;
            }"""
        )
        live["devices"].insert(0, live["devices"][0] | {"name": "new"})
        add_run(store, model=replace(NET, digest="0" * 64, shapes="x=1x64"))
        expect(page.locator(".cell")).to_have_count(9)
        expect(page.locator(".device")).to_have_count(2)
        kept = page.evaluate(
            """() => [document.querySelector(".matrix").parentNode.scrollLeft,
                String(getSelection()),
                focused.matches(".cell") && document.activeElement === focused]"""
        )
        assert kept == [150, "pi", True]
        expect(page.locator(".detail:visible")).to_have_attribute("data-key", chosen)
        page.close()


def test_a_hung_request_and_a_damaged_database_are_announced(visit):
    with serving(live_state()) as port:
        page = visit(f"http://127.0.0.1:{port}/", may_fail=True)
        page.route("**/parts/live", lambda route: None, times=1)
        expect(page.locator("#alert")).to_contain_text("doesn't answer")
        expect(page.locator("#stamp")).to_have_text("Not live")
        expect(page.locator("#alert")).to_be_hidden()
        expect(page.locator("#stamp")).to_have_text("Live")

        paths.database().write_text("not a database\n" * 100)
        expect(page.locator("#alert")).to_contain_text("Restore it from a backup")
        page.reload()
        expect(page.locator("#alert")).to_contain_text("Restore it from a backup")
        expect(page.locator(".device")).to_contain_text("ready")
        page.close()


@in_one_browser
def test_a_farm_that_is_down_gets_one_alert(visit):
    with serving(live_state()) as port:
        page = visit(f"http://127.0.0.1:{port}/", may_fail=True)
    page.wait_for_function("() => problems.live && problems.results")
    assert page.locator("[role=alert]").inner_text().count("doesn't answer") == 1
    expect(page.locator(".stale")).to_have_count(2)


@pytest.mark.parametrize(
    ("browser", "broken"),
    [("firefox", "window.URLSearchParams"), ("chromium", "Element.prototype.getAttributeNames")],
    indirect=["browser"],
)
def test_a_script_error_at_the_start_or_in_a_refresh_ends_live(visit, broken):
    with serving(live_state()) as port:
        page = visit(f"http://127.0.0.1:{port}/", may_fail=True, script=f"delete {broken}")
        page.wait_for_function("() => problems.script")
        assert "stopped updating" in page.locator("#alert").inner_text()
        assert page.locator("#stamp").inner_text() == "Not live"
        page.close()


@contextlib.contextmanager
def tuning(*flags):
    command = [sys.executable, "-m", "farm", "tune", "net.onnx", *flags]
    with subprocess.Popen(
        command, stderr=subprocess.DEVNULL, preexec_fn=farms.allow_ctrl_c
    ) as tune:
        try:
            yield tune
        finally:
            tune.send_signal(signal.SIGCONT)
            tune.send_signal(signal.SIGINT)


@pytest.fixture
def dashboard(cli, visit):
    """Of a real farm, with this machine and a board that never comes."""
    networks.small_cnn("net.onnx")
    absent = {
        "name": "board",
        "key": "rpi5",
        "via": "external",
        "target": farms.EMULATED_BOARD["target"],
    }
    farms.write_settings(farms.HERE | {"threads": 1}, absent, dashboard="127.0.0.1:0")
    try:
        cli("up", "--detach")
        address = json.loads(cli("status", "--json").stdout)["dashboard"]
        yield visit(f"http://{address}/", may_fail=True)
    finally:
        cli("down")
    farms.assert_nothing_left()


@in_one_browser
def test_a_tune_with_no_device_waits_and_then_fails_in_sight(dashboard):
    jobs, started = dashboard.locator(".jobs"), time.monotonic()
    with tuning("--key", "rpi5", "--wait", "8s") as tune:
        expect(jobs).to_contain_text("waiting for a device")
        expect(jobs).to_contain_text("giving up after 8 s")
        expect(jobs.locator("[data-label='Time left']")).to_have_text("-")
        assert tune.wait(120) == 1 and time.monotonic() > started + 8
    failure = dashboard.locator("#results .trouble")
    expect(failure).to_contain_text("net on rpi5 The last run failed")
    expect(failure.locator("code").last).to_have_text("farm doctor")
    assert "\n  board is offline" in failure.inner_text()


@in_one_browser
def test_a_suspended_tune_a_lost_device_and_the_farms_end_are_shown(cli, dashboard):
    card = dashboard.locator(".device").first
    expect(card).to_contain_text("1 thread")
    farms.processes_running("farm.devices.python_server", farms.farm_processes())[0].kill()
    expect(dashboard.locator("#incidents")).to_contain_text("here on local: lost")
    expect(dashboard.locator("#incidents")).to_contain_text("here on local: back")

    with tuning("--key", "local", "--time", "1h", "--trials", "100000") as tune:
        expect(card.locator(".work")).to_contain_text("net: ")
        tune.send_signal(signal.SIGSTOP)
        expect(dashboard.locator(".jobs .badge")).to_have_text("suspended")
        assert f"net on local, in process {tune.pid}" in cli("down").stdout
        dashboard.mouse.wheel(0, 5000)
        expect(dashboard.locator("#alert")).to_be_in_viewport()
        expect(dashboard.locator("#live")).to_have_class("stale")


@in_one_browser
def test_the_page_of_several_real_nights(cli, visit):
    networks.small_cnn("net.onnx")
    job = {"model": "net.onnx", "key": "local", "trials": 6}
    farms.write_settings(farms.HERE | {"threads": 1}, nightly=[job])
    for _ in range(3):
        # A slow spell would have a night time the model again for minutes; each is a first night.
        cli("nightly", "--out", "out")
        with open_store() as store:
            store.db.rows("UPDATE nights SET imported = 1")
    page = visit(Path("out/report.html").absolute().as_uri(), 390)
    wait_for_charts(page, 2 + page.locator("[data-chart=temperatures]").count())
    rows = page.locator(".rows tbody tr")
    expect(rows).to_have_count(5)
    expect(rows.nth(1)).to_contain_text("+bias +add +ReLU")
    assert "sum" in rows.nth(1).locator("b").inner_text()
    quiet_and_disturbed = "() => charts.get('history').chart.curves.slice(1, 3).flatMap(c => c.x)"
    assert len(page.evaluate(quiet_and_disturbed)) == 3
    assert too_wide(page) == []
    farms.assert_nothing_left()
