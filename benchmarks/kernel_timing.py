"""Timing one task's configs in this process, in turn, with their weights cold as in tuning."""

import math
import os
import random
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from farm.backends import DRIVERS, machine_for, space
from farm.backends.signature import Parameter
from farm.ir.config import Config
from farm.ir.program import Kernel
from farm.ir.target import Target
from farm.link import candidate
from farm.runtime import embedded
from farm.settings import Settings
from farm.toolchains import toolchain_for

# A turn's timing is the fastest of a few short samples, since disturbances only add time.
SAMPLES = 4
SAMPLE_SECONDS = 0.002


class KernelTimer:
    def __init__(self, target: Target, threads: int) -> None:
        os.environ["TVM_NUM_THREADS"] = str(threads)
        self._target, self._threads = target, threads
        self._toolchain = toolchain_for(target, Settings())
        # A lone thread's CPU time leaves out whatever else the core did meanwhile.
        self._clock = time.thread_time if threads == 1 else time.perf_counter
        self._tensors: dict[tuple[int, Parameter], Any] = {}

    def measure(
        self, kernel: Kernel, configs: Sequence[Config], rounds: int
    ) -> dict[Config, list[float]]:
        """Each config's seconds per call in each round."""
        self._tensors = {key: t for key, t in self._tensors.items() if key[1].role == "ring"}
        loaded = {config: self.load(kernel, config) for config in configs}
        timings: dict[Config, list[float]] = {config: [] for config in configs}
        calls = math.ceil(SAMPLE_SECONDS / min(timeit.repeat(loaded[configs[0]], number=1)))
        shuffler = random.Random(0)
        for _ in range(rounds):
            for config in shuffler.sample(list(configs), len(configs)):
                samples = timeit.Timer(loaded[config], timer=self._clock).repeat(SAMPLES, calls)
                timings[config].append(min(samples) / calls)
        return timings

    def load(self, kernel: Kernel, config: Config) -> Callable[[], object]:
        import tvm

        built = candidate.build_candidate(kernel, config, self._target, self._threads)
        with tempfile.TemporaryDirectory() as folder:
            code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
            code.write_bytes(built.code)
            self._toolchain.link([code], library)
            module = tvm.runtime.load_module(str(library))
        tensors = [self._tensor(*numbered) for numbered in enumerate(built.arguments)]
        return partial(module["kernel"], *tensors)

    def _tensor(self, position: int, argument: Parameter) -> Any:
        import tvm

        key = (0 if argument.role in ("ring", "cursor") else position, argument)
        if key not in self._tensors:
            fill = 0 if argument.role == "cursor" else 1
            self._tensors[key] = tvm.runtime.tensor(np.full(argument.shape, fill, argument.dtype))
        return self._tensors[key]


class GpuTimer:
    """Through the launcher that tuning uses, by the device's own clock."""

    def __init__(self, target: Target) -> None:
        import tvm

        self._machine = machine_for(target, 1)
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "launcher.so")
            toolchain = toolchain_for(target, Settings())
            library.write_bytes(embedded.launcher(toolchain, DRIVERS[target.backend]))
            self._launcher = tvm.runtime.load_module(str(library))
        self._launcher["farm_start"]()

    def measure(
        self, kernel: Kernel, configs: Sequence[Config], rounds: int
    ) -> dict[Config, list[float]]:
        from tvm.runtime import tensor

        compiled, samples, shuffler = {}, tensor(np.zeros(SAMPLES)), random.Random(0)
        for config in configs:
            template = space.template_for(kernel.task, config, self._machine)
            text = np.frombuffer(template.program(config).text().encode() + b"\0", np.uint8)
            program = self._launcher["farm_compile"](tensor(text))
            compiled[config] = program, template.parameters(config, kernel)
        timings: dict[Config, list[float]] = {config: [] for config in configs}
        for _ in range(rounds):
            for config in shuffler.sample(list(configs), len(configs)):
                program, parameters = compiled[config]
                tensors = [tensor(np.ones(each.shape, each.dtype)) for each in parameters]
                self._launcher["farm_call"](program, 1, samples, *tensors)
                timings[config].append(float(samples.numpy().min()))
        return timings
