"""Where farm keeps things."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """The database, logs and the coordinator's state. Not created by asking."""
    return _folder("FARM_HOME", platformdirs.user_data_path("farm"))


def cache() -> Path:
    """What can be rebuilt. Not created by asking."""
    return _folder("FARM_CACHE", platformdirs.user_cache_path("farm"))


def database() -> Path:
    return home() / "farm.db"


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
