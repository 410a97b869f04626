"""Results are written whole, and nothing else stays beside them."""

import subprocess
import sys
from pathlib import Path

from farm.host import files

KILLED = """
import os, pathlib
from farm.host import files
with files.staged(pathlib.Path("out")) as scratch:
    (scratch / "model.so").write_text("half")
    os.kill(os.getpid(), 9)
"""


def test_the_next_build_removes_what_a_killed_one_left_and_nothing_else():
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -9
    Path("out/.farm-settings").mkdir()
    Path("out/.farm-settings/farm.db").touch()
    assert len([*Path("out").iterdir()]) == 2
    with files.staged(Path("out")) as running:
        (running / "first").touch()
        with files.staged(Path("out")) as scratch:
            (scratch / "second").touch()
    assert {path.name for path in Path("out").iterdir()} == {".farm-settings", "first", "second"}
