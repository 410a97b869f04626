"""Records that farm 0.1.0 itself wrote. They are never edited.

`farm tune net.onnx --trials 40` on an x86-64 device with the key "desk" left farm.db. From that,
`farm db export` made export.jsonl and `farm tasks --json` made tasks.json.
"""

import gzip
import json
from pathlib import Path

import pytest

import farm
from farm.api.records import check_database, export_records, import_records
from farm.host import paths

RELEASE = Path(__file__).with_name("release-0.1.0")


def open_database():
    paths.home().mkdir()
    paths.database().write_bytes(gzip.decompress((RELEASE / "farm.db.gz").read_bytes()))


def import_export():
    (result,) = import_records([RELEASE / "export.jsonl"])
    assert (result.problems, result.refusal) == ([], None)


@pytest.fixture(params=[open_database, import_export], autouse=True)
def released_records(request):
    request.param()


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()[1:]]


def test_every_record_keeps_every_field():
    assert check_database() == []
    export_records(Path("now.jsonl"))
    for then, now in zip(
        records(RELEASE / "export.jsonl"), records(Path("now.jsonl")), strict=True
    ):
        if "scope" in then:
            then["scope"]["backend"] = "cpu"
        if "model" in then:
            then["model"]["allowed_precision"] = "float32"
        assert {name: now[name] for name in then} == then


def test_a_build_has_the_same_tasks_and_their_tuned_configs():
    model, then = RELEASE / "net.onnx", json.loads((RELEASE / "tasks.json").read_text())["tasks"]
    now = farm.tasks(model, key="desk").tasks
    assert [(task.id, task.config) for task in now] == [(t["id"], t["config"]) for t in then]

    tuned = farm.build(model, "tuned", key="desk")
    untuned = farm.build(model, "untuned", key="desk", untuned=True)
    assert tuned.tuned_tasks == tuned.tasks == 7
    assert tuned.non_default_tasks > 0
    assert tuned.library.read_bytes() != untuned.library.read_bytes()
