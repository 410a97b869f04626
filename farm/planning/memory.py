"""The memory that a library will take, from its plan alone."""

import numpy as np

from farm.backends import space
from farm.ir import arena
from farm.ir.program import buffer_bytes
from farm.planning.specs import BuildSpec


def planned_bytes(spec: BuildSpec) -> int:
    """Its weights as the kernels hold them, its working memory, and its inputs and outputs.

    A weight that is packed is held twice for a moment, so the largest counts once more.
    """
    program, configs, machine = spec.program, spec.all_configs, spec.machine
    weights, largest = set[tuple[int, int]](), 0
    for call in program.calls:
        config = configs[call.task.id]
        packings = space.template_for(call.task, config, machine).packings(config)
        for position, buffer in enumerate(call.inputs):
            if buffer in program.constants:
                size = program.constants[buffer].nbytes
                if packing := packings.get(position):
                    largest = max(largest, size)
                    size = packing.size * np.dtype(packing.dtype).itemsize
                weights.add((buffer, size))
    sizes, ports = buffer_bytes(program), (*program.inputs.values(), *program.outputs)
    working = arena.lay_out(program)[1] + sum(sizes.get(port.buffer, 0) for port in ports)
    return sum(size for _, size in weights) + largest + working
