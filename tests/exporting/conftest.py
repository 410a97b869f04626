import functools

import pytest

from tests.support import exporting


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return functools.cache(lambda name: exporting.loaded(name, tmp_path_factory.mktemp("export")))


@pytest.fixture(scope="session")
def exporters(models):
    return functools.cache(lambda name, target: exporting.exporter_of(models(name), target))
