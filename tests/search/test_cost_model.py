import numpy as np

from farm.ir.machine import AVX2
from farm.search import cost_model
from farm.search.cost_model import CostModel, TaskTimings
from tests.support.landscapes import OTHER_FORMS, TILES, bowl, features, task


def rows_of(model, task, configs, **extra):
    return model.encode(configs, [features(task, c, AVX2) | extra for c in configs], 1000)


def timings_of(model, task, configs, slowness=1.0):
    seconds = [slowness * bowl(task, config) for config in configs]
    return TaskTimings(rows_of(model, task, configs), np.log(seconds))


def test_untrained_it_gives_the_estimate():
    model = CostModel(0)
    model.fit([timings_of(model, task(10), TILES[:1])])
    predicted = model.predict(rows_of(model, task(10), [TILES[0], OTHER_FORMS[0]]))
    np.testing.assert_allclose(np.exp(predicted), [10_000, 11_000], rtol=1e-5)


def test_learns_across_tasks_and_devices_of_any_speed():
    model = CostModel(0)
    model.fit([timings_of(model, task(10 + n), TILES[n::17], 10.0**n) for n in range(6)])
    unseen = timings_of(model, task(5000), TILES)
    assert np.corrcoef(model.predict(unseen.rows), unseen.log_seconds)[0, 1] > 0.85


def test_features_that_appear_after_fitting_do_no_harm():
    model = CostModel(0)
    timings = timings_of(model, task(10), TILES[::5])
    model.fit([timings])
    wider = rows_of(model, task(10), TILES[::5], novel=1.0)
    np.testing.assert_array_equal(model.predict(wider), model.predict(timings.rows))


def test_the_training_set_is_bounded_and_keeps_short_tasks_and_winners():
    model = CostModel(0)
    long = [timings_of(model, task(10 + n), TILES) for n in range(12)]
    short, *rest = model.thinned([*long, timings_of(model, task(5), TILES[:3])])
    assert len(short.rows) == 3
    assert 3 + sum(len(timings.rows) for timings in rest) == cost_model.MAX_ROWS
    assert [min(each.log_seconds) for each in rest] == [min(each.log_seconds) for each in long]
