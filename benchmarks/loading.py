"""Time and memory to load and prepare ResNet-50, and a network with ten times its layers."""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.markdown import print_table

RESNET50_DEPTHS = (3, 4, 6, 3)


def write_resnet(path: Path, times: int) -> int:
    """With random weights and `times` as many blocks in each stage. Returns the node count."""
    from farm.sources.builtin import builder, resnet

    model = resnet.resnet50(builder.GraphWriter(), [times * depth for depth in RESNET50_DEPTHS])
    path.write_bytes(model.SerializeToString())
    return len(model.graph.node)


def measure(path: Path) -> list[float]:
    """Seconds and peak GB after loading and lowering, imports included; then after the check."""
    start = time.perf_counter()
    from farm.frontend import import_check, lowering
    from farm.frontend.loading import load_model

    def so_far() -> list[float]:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        return [time.perf_counter() - start, peak]

    model = load_model(str(path))
    lowered = lowering.lower(model)
    prepared = so_far()
    import_check.check_import(model, lowered)
    return prepared + so_far()


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark loading", description=__doc__)
    parser.add_argument("--times", type=int, default=10, help="how much deeper the second is")
    deeper = parser.parse_args(argv).times

    rows, figures = [], []
    # A new process for each step, so that each peak is its own.
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        for name, times in (("ResNet-50", 1), (f"{deeper} times the blocks", deeper)):
            path = Path(folder, "resnet.onnx")
            nodes = pool.submit(write_resnet, path, times).result()
            figures.append([nodes, path.stat().st_size / 1e6, *pool.submit(measure, path).result()])
            rows.append([name, nodes, *(f"{figure:.2f}" for figure in figures[-1][1:])])
    rows.append(["Ratio", *(f"{deep / base:.1f}" for base, deep in zip(*figures, strict=True))])
    header = ["Network", "Nodes", "File, MB", "Load and lower, s", "Peak, GB"]
    print_table([*header, "With the check of the import, s", "Peak, GB"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
