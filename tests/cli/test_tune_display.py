import io
from dataclasses import replace

from rich.console import Console

from farm.cli import tune_display
from farm.records import RunStatus
from farm.tuning.progress import Phase, Progress, TuneResult

SEARCHING = Progress("net", Phase.SEARCHING, "pi", "a76", 28, 27, 312, 93.25, 3725)


def test_plain_lines_come_with_each_phase_and_notices_once(capsys):
    lines = tune_display.PlainLines()
    noted = replace(SEARCHING, notices=("The weights are random.",))
    for progress in (noted, noted, replace(noted, phase=Phase.FINALS, seconds_left=5)):
        lines.show(progress)
    assert capsys.readouterr().err.splitlines() == [
        "The weights are random.",
        "net pi a76: searching, 27/28 tasks, 312 trials, about 93.2 ms, 1:02:05 left",
        "net pi a76: timing finalists, 27/28 tasks, 312 trials, about 93.2 ms, 0:05 left",
    ]


def test_advice_is_given_once_even_as_its_figures_drift(capsys, monkeypatch):
    monkeypatch.setattr(tune_display, "LINE_INTERVAL", 0)
    lines = tune_display.PlainLines()
    for note in ("could keep 9 cores busy", "could keep 11 cores busy", "pi is offline"):
        lines.show(replace(SEARCHING, note=note))
    notes = [line.partition("; ")[2] for line in capsys.readouterr().err.splitlines()]
    assert notes == ["could keep 9 cores busy", "", "pi is offline"]


def test_the_summary_claims_no_gain_for_a_tie_and_marks_a_disturbed_timing():
    result = TuneResult("net", "pi", "a76", RunStatus.DONE, 3, 9, 50.0, 51.0, 2e-6)
    result = replace(result, precision="float16", float32_latency_ms=61.5)
    text = "\n".join(tune_display.summary_lines(result))
    assert "(1.02x)" in text and "float16 is 1.23x as fast" in text and "disturbed" not in text
    tied = replace(result, ties=("default", "float32"), disturbed=True)
    text = "\n".join(tune_display.summary_lines(tied))
    assert "(a tie); disturbed" in text and "float16 ties with float32" in text
    assert "1.02" not in text and "1.23" not in text


def test_names_and_a_devices_words_stay_text():
    console = Console(file=io.StringIO(), width=80)
    odd = replace(SEARCHING, model="[/red]", key="[bold]pi", note="[/oops]\x1b[2J")
    console.print(tune_display.progress_table([odd]))
    text = console.file.getvalue()
    assert all(part in text for part in ("[/red]", "[bold]pi", "[/oops]", "27/28", "1:02:05"))
    assert "\x1b" not in text


def test_the_summary_says_when_a_device_is_emulated():
    result = TuneResult(
        "net", "arm", "a76", RunStatus.DONE, 3, 9, 50.0, 100.0, 2e-6, {"qemu": 9}, 1, emulated=True
    )
    text = "\n".join(tune_display.summary_lines(result))
    assert "50.0 ms, against 100.0 ms with default configs (2.00x); emulated" in text
    assert "9 on 3 tasks (qemu 9)" in text
