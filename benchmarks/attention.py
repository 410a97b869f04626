"""The memory that attention takes up to its first answer, at several lengths."""

import argparse
import sys
from collections.abc import Sequence

import onnx

import farm
from benchmarks import searches
from benchmarks.markdown import print_table

NETWORK = """<ir_version: 10, opset_import: ["": 17]>
attention (float[2,{0},64] q, float[2,64,{0}] k, float[2,{0},64] v) => (float[2,{0},64] y) {{
    scores = MatMul (q, k) shares = Softmax (scores) y = MatMul (shares, v) }}"""


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark attention", description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[512, 1024, 2048])
    rows = []
    with searches.new_farm({"name": "here", "key": "local", "via": "local", "threads": 1}):
        for length in parser.parse_args(argv).lengths:
            timed = farm.bench(onnx.parser.parse_model(NETWORK.format(length)), runs=1)
            sizes = timed.peak_memory_bytes or 0, 2 * 4 * length**2
            rows.append([length, *(f"{size / 1e6:.1f}" for size in sizes)])
    print_table(["Length", "Memory, MB", "All the scores would take"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
