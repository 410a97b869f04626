"""docs/operators.md."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_page_is_what_its_script_writes():
    written = subprocess.check_output([sys.executable, ROOT / "scripts/operators_page.py"])
    assert (ROOT / "docs/operators.md").read_bytes() == written
