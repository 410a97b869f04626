"""Measures a library's accuracy on the user's own data."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from farm.api import answering, loading
from farm.api.classes import attached_class, current_settings
from farm.api.options import ModelOptions, takes_model_options
from farm.api.precisions import mixer_for, preprocessing_for
from farm.coordinator.client import connect
from farm.devices.named_targets import named_class
from farm.errors import InputError
from farm.evaluation.dataset import Dataset
from farm.evaluation.differences import Change
from farm.evaluation.scores import Interval, MeanOf, Score, UserMetric
from farm.evaluation.streaming import Progress, Stream
from farm.frontend.model import Model
from farm.host import cores
from farm.measure import leases
from farm.planning import specs
from farm.planning.specs import BuildSpec
from farm.precision.mixed import MixedModel
from farm.precision.mixing import Mixer
from farm.precision.summary import Summary
from farm.settings import Settings
from farm.sources.locating import ModelSource
from farm.store.database import Store, open_store


@dataclass(frozen=True)
class EvalResult(Summary):
    """How a library did on a folder of samples, on the `devices` that are named.

    `accuracy` is the first of `scores`, from 0 to 1, and `metric` is its name. They are None
    without `labels`, which says where those came from. `noise`, `agreement` and `cosine` compare
    the answers with float32's on `compared_samples` of them. `calibration_noise` is the error on
    the samples by which the mix was chosen, and None where farm lowered nothing.
    """

    model: str
    key: str
    device_class: str
    devices: tuple[str, ...]
    emulated: bool
    threads: int
    samples: int
    labels: str | None
    metric: str | None
    accuracy: float | None
    float32_accuracy: float | None
    difference_interval: Interval | None
    scores: tuple[Score, ...]
    compared_samples: int
    calibration_noise: float | None
    agreement: float | None
    cosine: float | None
    most_changed: tuple[Change, ...]
    notices: tuple[str, ...]


@takes_model_options
def evaluate(
    model: ModelSource,
    data: str | Path,
    *,
    annotations: str | Path | None = None,
    labels: str | Path | None = None,
    metric: UserMetric | None = None,
    key: str | None = None,
    device_class: str | None = None,
    target: str | None = None,
    threads: int | None = None,
    untuned: bool = False,
    config: Path | None = None,
    on_progress: Progress | None = None,
    **options: Unpack[ModelOptions],
) -> EvalResult:
    """Runs the library that `build` would write on the samples in the folder `data`.

    `annotations` has their right answers, unless those are in `data`, and `labels` has the model's
    class names. `metric` takes one sample's outputs by name and the sample, which has a `file` and
    a `label`. Its mean is then the accuracy. With `target`, this machine stands in for a device.
    """
    if target is not None and (key, device_class) != (None, None):
        raise InputError("--target is in place of --key and --class. Give it or them.")
    settings = current_settings(config)
    key = target or leases.choose_keys(settings, [key] if key else [])[0]
    with specs.off_device_cores(settings):
        loaded = loading.load(model, options, has_image=True)
        mixer = mixer_for(loaded, options)
        dataset = dataset_for(loaded, data, options, mixer, annotations, labels)
        loading.check_import(loaded)
    with contextlib.ExitStack() as stack:
        farm = None if target else stack.enter_context(connect(settings, [key]))
        with open_store() as store:
            if farm:
                settings = farm.settings
                chosen = attached_class(farm, store, key, device_class, options["backend"])
            else:
                chosen, untuned = named_class(key, options["backend"]), True
            with specs.off_device_cores(settings):
                spec = specs.make_spec(store, loaded, key, chosen, threads, mixer, untuned)
            _refuse_new_mix(store, spec)
        result = evaluate_spec(
            spec, dataset, settings, on_host=not farm, metric=metric, on_progress=on_progress
        )
    return replace(result, notices=(*spec.notices, *result.notices))


def dataset_for(
    model: Model,
    data: str | Path,
    options: ModelOptions,
    mixer: Mixer | None = None,
    annotations: str | Path | None = None,
    labels: str | Path | None = None,
) -> Dataset:
    """Mistakes are found here, before any device is needed."""
    files = (None if each is None else Path(each).expanduser() for each in (annotations, labels))
    given, how = list(options["inputs"] or ()), preprocessing_for(options, mixer)
    with cores.working():
        return Dataset(Path(data).expanduser(), model, given, how, *files)


def evaluate_spec(
    spec: BuildSpec,
    dataset: Dataset,
    settings: Settings,
    *,
    on_host: bool = False,
    metric: UserMetric | None = None,
    on_progress: Progress | None = None,
) -> EvalResult:
    """Hold no lease meanwhile. The result's notices are without the spec's."""
    model, names = spec.model, [output.name for output in spec.model.outputs]
    original = model.original if isinstance(model, MixedModel) else model
    scorer = MeanOf(metric, names) if metric else dataset.metric()
    place = (
        answering.on_host(spec, settings, len(dataset))
        if on_host
        else answering.on_devices(spec, settings)
    )
    with specs.off_device_cores(settings), place as (answerer, library):
        stream = Stream(dataset, original, is_lowered=original is not model)
        found = stream.run(answerer, scorer, on_progress or (lambda done, total: None))
    summary, notices = spec.summary(library), list(dataset.notices)
    with cores.working():
        scores = scorer.scores() if scorer else []
    if original is model:  # It is its own float32, unless the file came in a lower precision.
        is_float = summary.precision == "float32"
        known = [replace(score, interval=(0.0, 0.0)) for score in scores]
        scores = known if is_float else [Score(s.metric, s.value, None, None) for s in scores]
    elif summary.tolerance is not None and found.noise > summary.tolerance:
        notices.append(
            f"The quantisation error on these samples is over the tolerance of "
            f"{summary.tolerance:g}. Calibrate on samples like them, or lower --tolerance."
        )
    first = scores[0] if scores else None
    return EvalResult(
        model=model.identity.name,
        key=spec.key,
        device_class=spec.device_class.id,
        devices=tuple(sorted(answerer.places)),
        emulated=answerer.is_emulated,
        threads=spec.scope.threads,
        samples=len(dataset),
        labels=dataset.label_source,
        metric=first.metric if first else None,
        accuracy=first.value if first else None,
        float32_accuracy=first.float32 if first else None,
        difference_interval=first.interval if first else None,
        scores=tuple(scores),
        compared_samples=found.count,
        calibration_noise=None if original is model else summary.noise,
        agreement=found.agreement,
        cosine=found.cosine,
        most_changed=tuple(found.most_changed),
        notices=(*notices, *(scorer.notices if scorer else ())),
        **vars(replace(summary, noise=found.noise)),
    )


def _refuse_new_mix(store: Store, spec: BuildSpec) -> None:
    tuned = store.selection_to_build(spec.model.identity, spec.scope)
    if spec.mix and tuned and tuned.mix and tuned.mix.recipe != spec.mix.recipe:
        raise InputError(
            "These options would choose other precisions than those that were tuned. Leave out "
            "--calibrate and --tolerance to evaluate those, or `farm tune` with these first."
        )
