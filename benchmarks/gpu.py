"""Tunes networks and matrix products through OpenCL, and times them against OpenCV and CLBlast.

CLBlast must be installed: it is libclblast1 in Debian.
"""

import argparse
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from benchmarks import networks, opencl_peers, runtimes, subjects
from benchmarks.homes import Home
from benchmarks.markdown import print_table
from benchmarks.runtimes import Call
from benchmarks.subjects import Subject
from benchmarks.turns import Ratio, time_in_turn
from farm.devices.local import local_class
from farm.ir.target import Gpu
from farm.report.words import figure
from farm.verify.accuracy import MODEL_LIMIT
from farm.verify.compare import relative_error

NETWORKS = ("resnet18", "mobilenetv2", "yolo11n", "minilm")
# Rows, depth and columns: MiniLM's, a 1x1 convolution, a square and a classifier.
PRODUCTS = ("128x384x1536", "128x1536x384", "3136x64x256", "512x512x512", "1x2048x1000")
BACKEND = "--backend=opencl"


def product_file(sizes: str, work: Path) -> Path:
    rows, depth, columns = map(int, sizes.split("x"))
    path = work / f"{sizes}.onnx"
    if not path.exists():
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": 17]> product (float[{rows},{depth}] x)'
            f" => (float[{rows},{columns}] y) {{ y = MatMul (x, w) }}"
        )
        weights = np.random.default_rng(0).standard_normal((depth, columns), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        work.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)
    return path


def peers_of(name: str, subject: Subject, gpu: Gpu) -> Mapping[str, Call]:
    if name == "resnet18":
        return {"OpenCV": opencl_peers.opencv(subject, gpu)}
    if name not in PRODUCTS:
        return {}
    weights = onnx.numpy_helper.to_array(onnx.load(subject.source).graph.initializer[0])
    calls = opencl_peers.clblast(subject.sample().inputs["x"], weights)
    return {f"CLBlast, {layout}": call for layout, call in calls.items()}


def callers_share(call: Call) -> float:
    """Of the process's CPU time. Where the device is the CPU, its work is in other threads."""
    own, whole = time.thread_time(), time.process_time()
    for _ in range(3):
        call()
    return (time.thread_time() - own) / (time.process_time() - whole)


def contest(name: str, subject: Subject, home: Home, gpu: Gpu, seconds: float) -> list[object]:
    ours = {
        n: runtimes.library(home.folder / n / "model.so", subject) for n in ("tuned", "untuned")
    }
    theirs, expected = peers_of(name, subject, gpu), subject.sample().outputs.values()
    errors = {
        each: max(
            relative_error(a.reshape(e.shape), e) for a, e in zip(call(), expected, strict=True)
        )
        for each, call in {**ours, **theirs}.items()
    }
    if wrong := [each for each, error in errors.items() if not error <= MODEL_LIMIT]:
        sys.exit(f"Wrong answers for {name}: {wrong}")
    rounds = time_in_turn({**ours, **theirs}, seconds)
    row = [name, home.last_tuning().result["trials"], figure(float(np.median(rounds["tuned"])))]
    row += [Ratio.of(rounds["tuned"], rounds["untuned"]), f"{errors['tuned']:.0e}"]
    if not theirs:
        return [*row, "", "", ""]
    peer = min(theirs, key=lambda each: np.median(rounds[each]))
    ratio = Ratio.of(rounds["tuned"], rounds[peer])
    return [*row, peer, ratio, f"{callers_share(theirs[peer]):.1%}"]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark gpu", description=__doc__)
    parser.add_argument("models", nargs="*", default=[*NETWORKS, *PRODUCTS])
    parser.add_argument("--time", default="4m", help="for each network's tuning (default: 4m)")
    parser.add_argument("--trials", default="60", help="for each product's (default: 60)")
    parser.add_argument("--seconds", type=float, default=8, help="for each contest")
    parser.add_argument("--steps", nargs="*", choices=networks.STEPS, default=networks.STEPS)
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)

    gpu, rows = local_class(backend="opencl").target.gpu, []
    assert gpu
    for name in options.models:
        source = str(product_file(name, options.work / "products")) if name in PRODUCTS else name
        subject = subjects.subject(source, options.work)
        home = Home(subject.folder / "opencl")
        if "tune" in options.steps:
            subject.original_file()  # A download isn't tuning.
            shutil.rmtree(home.folder, ignore_errors=True)
            budget = f"--trials={options.trials}" if name in PRODUCTS else f"--time={options.time}"
            home.tune(subject, 1, BACKEND, budget)
        if "build" in options.steps:
            for folder, flags in (("tuned", []), ("untuned", ["--untuned"])):
                home.run("build", *subject.arguments, BACKEND, *flags, "-o", folder)
        if "time" in options.steps:
            rows.append(contest(name, subject, home, gpu, options.seconds))
    print(f"On {gpu.description}:\n")
    ours = "Model", "Trials", "farm, ms", "Tuned over untuned", "Error"
    print_table((*ours, "Peer", "Over the peer", "The peer's work in its caller's thread"), rows)


if __name__ == "__main__":
    main(sys.argv[1:])
