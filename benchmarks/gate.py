"""How often `farm check` passes an unchanged model, and one with a fifth more work."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

import farm
from benchmarks import searches
from benchmarks.markdown import print_table


def convolutions(path: Path, layers: int) -> Path:
    """Layers that are all alike, so that the time follows their number."""
    nodes = [f"x{n + 1} = Conv <pads = [1,1,1,1]> (x{n}, w)" for n in range(layers)]
    network = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 17]> '
        f"net (float[1,32,28,28] x0) => (x{layers}) {{ {' '.join(nodes)} }}"
    )
    weights = np.random.default_rng(0).normal(0, 0.06, (32, 32, 3, 3))
    network.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype("f"), "w"))
    onnx.save(network, path)
    return path


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark gate", description=__doc__)
    parser.add_argument("--checks", type=int, default=50, help="of the unchanged model")
    parser.add_argument("--slower", type=int, default=10, help="checks of the slower one")
    options = parser.parse_args(argv)
    here, rows = {"name": "here", "key": "local", "via": "local"}, []
    with tempfile.TemporaryDirectory() as folder, searches.new_farm(here):
        old = convolutions(Path(folder, "old.onnx"), 10)
        for name, layers, count in (
            ("Unchanged", 10, options.checks),
            ("20% more work", 12, options.slower),
        ):
            new = convolutions(Path(folder, "new.onnx"), layers)
            results = [farm.check(new, baseline=old) for _ in range(count)]
            latencies = [result.verdicts[0] for result in results]
            ratios = [verdict.value or 0 for verdict in latencies]
            # The slower model's other answers must not count as finding its slowness.
            passes = (
                [r.passed for r in results]
                if layers == 10
                else [v.status == "passed" for v in latencies]
            )
            rows.append(
                [name, f"{sum(passes)} of {count}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
            )
    print_table(["Model", "Passed", "Latency over the baseline's"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
