"""A fixture for the conftest.py of tests that compile or time."""

import tempfile

import pytest


@pytest.fixture(autouse=True)
def own_core_lock(tmp_path_factory, monkeypatch):
    """The lock on the host's cores lives in the temporary folder. Other tests shouldn't hold it."""
    folder = tmp_path_factory.mktemp("tmp")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
