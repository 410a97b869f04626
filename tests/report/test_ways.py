import json
import shlex
from dataclasses import replace

from farm.api.results import results
from farm.report import ways
from tests.support.records import HOSTILE, NET, PI, add_run, comparison, way_timing


def test_the_recommendation_sets_the_winner_against_the_other_runtime():
    assert ways.recommendation(comparison()) == (
        "Ship farm cpu int8, 2 threads (8.00 ms). ONNX Runtime's best is cpu float32, 4 threads "
        "(12.0 ms), which takes 1.50 times as long."
    )
    tie = comparison(way_timing(10.2, 2), way_timing(10.0, 4))
    assert ways.recommendation(tie).endswith("4 threads (10.0 ms), and has fewer cores.")


def test_if_onnx_runtime_wins_it_says_so_and_still_offers_farms_best():
    found = comparison(way_timing(5.0, runtime="onnxruntime"), way_timing(6.0))
    result = ways.comparison_result(found, PI)
    assert result.recommendation.startswith("ONNX Runtime wins. Ship ONNX Runtime cpu float32")
    assert [(way.recommended, way.command) for way in result.ways] == [
        (True, None),
        (False, "farm build net.onnx --threads 1"),
    ]
    assert [command for _, command in ways.how_to_build(result)] == [None, result.ways[1].command]


def test_a_report_has_the_latest_comparison_of_what_it_is_filtered_to(store):
    add_run(store, model=replace(NET, name="other", digest="b" * 64), key="elsewhere")
    store.save_class(PI, "rpi5")
    store.add(comparison(model=replace(NET, digest="c" * 64), device="before"))
    store.add(comparison())
    for report in (results(), results("net.onnx"), results(key="rpi5")):
        assert [(each.device, each.digest) for each in report.comparisons] == [("pi", NET.digest)]
    assert results("other").comparisons == results(key="elsewhere").comparisons == ()


def test_the_terminal_the_json_and_the_page_show_it_and_names_stay_text(store, cli, tmp_path):
    words = ("build", HOSTILE, "--key", "a-long-key" * 8)
    first, *others = comparison().ways
    store.add(comparison(replace(first, arguments=words), *others, notices=(HOSTILE,)))

    text = cli("report").stdout
    assert "Nothing is tuned" not in text and "\x1b" not in text
    assert "farm cpu int8 2 8.00 8.80 16.0 30.0 9.00 4.00 0.031" in " ".join(text.split())
    assert "farm cpu float32 *" in text and "It crashed." in text
    (command,) = (line for line in text.splitlines() if line.startswith("  farm build"))
    assert command.endswith(words[-1])

    (found,) = json.loads(cli("report", "--json").stdout)["comparisons"]
    assert [way["recommended"] for way in found["ways"]] == [True, False, False, False]
    assert shlex.split(found["ways"][0]["command"]) == ["farm", *words]

    results(html=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Ship farm cpu int8" in page and "<img src=x" not in page
