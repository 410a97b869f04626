"""The test that a device must pass before it gets work: upload a kernel, run it, compare."""

import hashlib
import importlib.metadata
import json
import sys
import threading
from pathlib import Path

import numpy as np

from farm.devices.transport import last_line, run_command
from farm.errors import FarmError
from farm.host import cache, disk, paths
from farm.rpc.session import RpcSession
from farm.toolchains import Toolchain

SIZE = 1024
ENTRY = "square_plus_one"
_BUILDER = Path(__file__).with_name("health_kernel.py")
_BUILD_SECONDS = 300

# Builds are few and each loads TVM, so they take turns.
_building = threading.Lock()
_libraries: dict[Toolchain, bytes] = {}


def health_library(toolchain: Toolchain) -> bytes:
    """The test kernel, compiled by TVM for the target and linked as candidates are."""
    if toolchain not in _libraries:
        with _building, disk.scratch() as folder:
            if toolchain not in _libraries:
                library = folder / "health.so"
                toolchain.link([_object_file(toolchain)], library)
                _libraries[toolchain] = library.read_bytes()
    return _libraries[toolchain]


def check_health(session: RpcSession, library: bytes) -> None:
    # Small integers, so that the right answer is exact.
    values = np.random.default_rng().integers(-100, 100, SIZE).astype("float32")
    result = session.tensor(np.zeros_like(values))
    session.load(library).function(ENTRY)(session.tensor(values), result)
    if not np.array_equal(session.read(result), values * values + 1):
        raise FarmError("the test kernel gave a wrong answer. Check the device's `target`.")


def _object_file(toolchain: Toolchain) -> Path:
    target = json.dumps(toolchain.target.for_tvm(1))
    recipe = target + importlib.metadata.version("apache-tvm") + _BUILDER.read_text()
    path = paths.cache() / "health" / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.o"

    def make(built: Path) -> None:
        arguments = [target, ENTRY, str(SIZE), str(built)]
        done = run_command([sys.executable, "-P", str(_BUILDER), *arguments], _BUILD_SECONDS)
        if done.returncode:
            raise FarmError(
                f"TVM can't compile for its target: {last_line(done.stderr)} "
                "Check the device's `target`, and run `farm doctor`."
            )

    return cache.cached_file(path, make)
