"""A detector, speech models, a text reader and a decoder, used as an app would use them.

Each is tuned from an empty database at one thread, and timed in turn with ONNX Runtime on inputs
that the check didn't use.
"""

import argparse
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnxruntime

import farm
from benchmarks import exporting, homes, int8_models, subjects
from benchmarks.markdown import print_table
from benchmarks.turns import Ratio, time_in_turn
from farm.networks.network import Array
from farm.verify.accuracy import MODEL_LIMIT
from farm.verify.compare import relative_error

Run = Callable[..., Sequence[Array]]
Job = Callable[[Run], list[Array]]

_PROMPT = (464, 2068, 7586, 21831)  # "The quick brown fox"
_SHAPES = {"silero_vad": {"input": (1, 576), "state": (2, 1, 128)}}


def _noise(*shape: int) -> Array:
    return np.random.default_rng(7).standard_normal(shape, np.float32)


def _once(*inputs: Array) -> Job:
    return lambda run: list(run(*inputs))


def _detect() -> Job:
    """Boxes go from left to right, since two with nearly one score may come in either order."""
    photos = int8_models.crops(640, 4, normalise=False, seed=1)

    def job(run: Run) -> list[Array]:
        found = (run(photo[None])[0][0] for photo in photos)
        return [boxes[boxes[:, 0].argsort()] for boxes in found]

    return job


def _listen() -> Job:
    """Two seconds of a buzz that comes and goes."""
    seconds = np.arange(64 + 64 * 512) / 16000
    buzz = sum(np.sin(2 * np.pi * n * seconds * (120 + 20 * seconds)) / n for n in range(1, 20))
    sound = np.float32(buzz * np.sin(4 * seconds).clip(0) / 5 + _noise(len(seconds)) / 100)

    def job(run: Run) -> list[Array]:
        state, chances, rate = np.zeros((2, 1, 128), np.float32), [], np.array(16000)
        for start in range(0, len(sound) - 64, 512):
            chance, state = run(sound[None, start : start + 576], state, rate)
            chances.append(chance)
        return [np.array(chances), state]

    return job


def _generate() -> Job:
    def job(run: Run) -> list[Array]:
        tokens, caches = list(_PROMPT), [np.zeros((1, 12, 64, 64), np.float32)] * 12
        for position in range(len(_PROMPT) + 31):
            logits, *caches = run(np.array([[tokens[position]]]), np.array([position]), *caches)
            tokens += [int(logits.argmax())] * (position + 1 == len(tokens))
        return [np.array(tokens), logits]

    return job


JOBS: dict[str, Callable[[], Job]] = {
    "yolo11n_nms": _detect,
    "silero_vad": _listen,
    "text_line": lambda: _once(_noise(1, 1, 32, 256)),
    "distilgpt2": _generate,
    "whisper_encoder": lambda: _once(_noise(1, 80, 3000) / 2),
    "whisper_decoder": lambda: _once(np.arange(500, 532)[None], _noise(1, 1500, 384)),
}


def row(name: str, options: argparse.Namespace) -> list[object]:
    path = exporting.export(name, options.work / "int8", int8_models.crops(640, 5, normalise=False))
    subject = replace(subjects.subject(str(path), options.work), shapes=_SHAPES.get(name, {}))
    home = homes.home_of(subject, 1)
    shutil.rmtree(home.folder, ignore_errors=True)
    if options.time != "0":
        home.tune(subject, 1, f"--time={options.time}")
    home.run("build", *subject.arguments, "--threads=1", "-o", "tuned")

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    session, model = onnxruntime.InferenceSession(path, settings), farm.load(home.folder / "tuned")
    job, names = JOBS[name](), [spec.name for spec in model.inputs]

    def ours() -> list[Array]:
        return job(model if len(model.outputs) > 1 else lambda *inputs: [model(*inputs)])

    def theirs() -> list[Array]:
        return job(lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True))))

    pairs = list(zip(ours(), theirs(), strict=True))
    error = max(relative_error(*pair) for pair in pairs)
    if error > MODEL_LIMIT or any(a.dtype.kind == "i" and (a != b).any() for a, b in pairs):
        sys.exit(f"{name} doesn't agree with ONNX Runtime: it is off by {error:.1e}.")
    if name == "yolo11n_nms":
        print("Boxes:", [int((boxes[..., 4] > 0).sum()) for boxes, _ in pairs], file=sys.stderr)
    rounds = time_in_turn({"farm": ours, "peer": theirs}, options.seconds)
    times = (f"{np.median(each):.1f}" for each in rounds.values())
    return [name, *times, Ratio.of(*rounds.values()), f"{error:.0e}"]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark applications", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(JOBS), help=f"default: {', '.join(JOBS)}")
    parser.add_argument("--time", default="2m", help="for each tuning; 0 for none (default: 2m)")
    parser.add_argument("--seconds", type=float, default=15, help="for each contest")
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)
    options.work = options.work.absolute()
    headings = "Model", "farm, ms", "ONNX Runtime", "Over ONNX Runtime", "Error"
    print_table(headings, [row(name, options) for name in options.models])


if __name__ == "__main__":
    main(sys.argv[1:])
