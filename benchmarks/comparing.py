"""How long `farm compare` takes on this machine, from an empty database."""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.homes import Home
from benchmarks.precision_samples import PHOTOS, save_crops

SAMPLES = 32


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark comparing", description=__doc__)
    parser.add_argument("model", nargs="?", default="mobilenetv2", help="an image classifier")
    parser.add_argument("--time", help="default: that of `farm compare`")
    given = parser.parse_args(argv)
    model = str(path.absolute()) if (path := Path(given.model)).exists() else given.model

    with tempfile.TemporaryDirectory() as folder:
        photos = save_crops(Path(folder, "photos"), PHOTOS[-2:], SAMPLES, 0)
        arguments = ["compare", model, "--calibrate", str(photos), "--pixels", "imagenet"]
        arguments += ["--time", given.time] if given.time else []
        started = time.perf_counter()
        status = Home(Path(folder, "home")).start(arguments).wait()
        print(f"It took {time.perf_counter() - started:.0f} s.")
    sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
