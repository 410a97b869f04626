"""Runs a model on a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from farm.api import loading
from farm.api.classes import attached_class, current_settings
from farm.api.options import ModelOptions, takes_model_options
from farm.api.precisions import mixer_for
from farm.coordinator.client import connect
from farm.errors import InputError
from farm.frontend.model import Model
from farm.host import files
from farm.measure import leases
from farm.networks.network import Array
from farm.planning import checking, specs
from farm.precision.summary import Summary
from farm.rpc.vm import RemoteModel
from farm.sources.locating import ModelSource
from farm.store.database import open_store
from farm.vision.images import Preprocessing
from farm.vision.pictures import ImageJob, ImageResult

_LEASE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class RunResult(Summary):
    """What a model gave on a device.

    `outputs` is by name, and is empty for a folder of images. `max_error` is the difference from
    ONNX Runtime's answer on the given or sample inputs.
    """

    model: str
    key: str
    device_class: str
    device: str
    emulated: bool
    threads: int
    max_error: float
    outputs: dict[str, Array]
    images: tuple[ImageResult, ...]
    saved: Path | None
    notices: tuple[str, ...]


@takes_model_options
def run(
    model: ModelSource,
    *,
    key: str | None = None,
    device_class: str | None = None,
    threads: int | None = None,
    image: str | Path | None = None,
    labels: str | Path | None = None,
    output: str | Path | None = None,
    untuned: bool = False,
    config: Path | None = None,
    on_image: Callable[[ImageResult], None] | None = None,
    **options: Unpack[ModelOptions],
) -> RunResult:
    """Runs `inputs`, or `image`: a file or a folder of them. Other inputs get sample data.

    `output` is an .npy or .npz file for the raw outputs, or a folder for results. Masks go there,
    by default to the working folder.
    """
    settings = current_settings(config)
    (key,) = leases.choose_keys(settings, [key] if key else [])
    if image is None and labels:
        raise InputError("--labels is for --image. Add it.")
    with specs.off_device_cores(settings):
        loaded = loading.load(model, options, has_image=image is not None)
        mixer = mixer_for(loaded, options)
        loading.check_import(loaded)
    destination = files.destination(output, len(loaded.outputs))
    job, given = None, list(options["inputs"] or ())
    if image is not None:
        how = options["preprocessing"] or Preprocessing()
        if how == Preprocessing() and mixer and mixer.stored_preprocessing:
            how = Preprocessing(**mixer.stored_preprocessing)
        job = ImageJob(loaded, given, Path(image), how, labels, destination)

    with connect(settings, [key]) as farm:
        settings = farm.settings
        with open_store() as store:
            chosen = attached_class(farm, store, key, device_class, options["backend"])
            with specs.off_device_cores(settings):
                spec = specs.make_spec(store, loaded, key, chosen, threads, mixer, untuned)
        with specs.off_device_cores(settings), specs.builder_for(spec, settings) as builder:
            library = spec.build(builder)
        threads = spec.scope.threads
        with (
            leases.lease(farm, key, chosen.id, threads, lifetime=_LEASE_SECONDS) as held,
            checking.device_errors(held.device.name),
        ):
            remote = RemoteModel(held.session, library)
            error = checking.verify(remote, library, spec, held.device.name).error
            arrays = remote.run(spec.model.sample_inputs)
            results, arrays = job.run(remote.run, on_image) if job else ((), arrays)

    outputs = dict(zip((spec.name for spec in loaded.outputs), arrays, strict=False))
    saved = destination.file
    if saved is None and destination.is_chosen and job is None:
        saved = destination.folder / "outputs.npz"
    if saved:
        files.save_arrays(saved, outputs)
    notices = job.notices if job else _sampled(loaded, given)
    notices += leases.crowding_notices([held.device], threads)
    return RunResult(
        model=loaded.identity.name,
        key=key,
        device_class=chosen.id,
        device=held.device.name,
        emulated=chosen.emulated,
        threads=threads,
        max_error=error,
        outputs=outputs,
        images=results,
        saved=saved,
        notices=(*spec.notices, *spec.import_notices, *notices),
        **vars(spec.summary(library)),
    )


def _sampled(model: Model, given: Sequence[str]) -> list[str]:
    names = [] if "" in given else [spec.name for spec in model.inputs if spec.name not in given]
    notice = f"Random data was used for {', '.join(names)}. --input or --image gives real data."
    return [notice] if names else []
