"""Keeps what TVM prints out of the user's terminal, and out of JSON on standard output."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """TVM's C++ has no setting for its warnings, and writes them straight to descriptor 2."""
    sys.stderr.flush()
    terminal = os.dup(2)
    try:
        with (
            Path(os.devnull).open("wb") as nowhere,
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
