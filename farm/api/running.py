"""Runs a model on a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from farm.coordinator.client import connect
from farm.errors import InputError
from farm.frontend.model import Model
from farm.host import files
from farm.measure import leases
from farm.measure.race import Race
from farm.networks.network import Array
from farm.planning import contending, specs
from farm.planning.classes import current_settings
from farm.planning.options import NPUS, ModelOptions, takes_model_options_with_npus
from farm.planning.precision_options import preprocessing_for
from farm.precision.summary import Summary
from farm.sources.locating import ModelSource
from farm.vision.images import Preprocessing
from farm.vision.pictures import ImageJob, ImageResult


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


@takes_model_options_with_npus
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
        loaded, mixer = contending.load(model, options, has_image=image is not None)
    destination = files.destination(output, len(loaded.outputs))
    given, how = list(options["inputs"] or ()), preprocessing_for(options, mixer)

    def image_job(how: Preprocessing) -> ImageJob | None:
        if image is None:
            return None
        return ImageJob(loaded, given, Path(image), how, labels, destination)

    # Mistakes are found before a device is needed, unless an NPU's file must say how to prepare.
    awaits_file = options["backend"] in NPUS and how == Preprocessing()
    job = None if awaits_file else image_job(how)
    with connect(settings, [key]) as farm:
        chosen, contender = contending.contender_for(
            farm, model, loaded, mixer, options, key, device_class, threads, untuned
        )
        if awaits_file:
            job = image_job(Preprocessing(**contender.summary.preprocessing or {}))
        with Race(farm, key, chosen, {"model": contender}, needed=["model"]) as race:
            started, device = race.started["model"], race.device
            with contender.errors(device.name):
                answer = started.remote.run
                results, arrays = (
                    job.run(answer, on_image) if job else ((), answer(contender.inputs))
                )

    outputs = dict(zip((spec.name for spec in loaded.outputs), arrays, strict=False))
    saved = destination.file
    if saved is None and destination.is_chosen and job is None:
        saved = destination.folder / "outputs.npz"
    if saved:
        files.save_arrays(saved, outputs)
    notices = job.notices if job else _sampled(loaded, given)
    notices += leases.crowding_notices([device], contender.threads)
    return RunResult(
        model=loaded.identity.name,
        key=key,
        device_class=chosen.id,
        device=device.name,
        emulated=chosen.emulated or not contender.is_timed,
        threads=contender.threads,
        max_error=started.agreement.error,
        outputs=outputs,
        images=results,
        saved=saved,
        notices=(*contender.notices, *started.notices, *notices),
        **vars(contender.summary),
    )


def _sampled(model: Model, given: Sequence[str]) -> list[str]:
    names = [] if "" in given else [spec.name for spec in model.inputs if spec.name not in given]
    notice = f"Random data was used for {', '.join(names)}. --input or --image gives real data."
    return [notice] if names else []
