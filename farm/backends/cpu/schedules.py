"""Schedules for imported functions: a sound default, and MetaSchedule's generated space."""

import contextlib
import json
from typing import Any

import tvm
from tvm import s_tir, tirx

from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.source import ImportedFunction
from farm.ir.target import Target
from farm.ir.traces import check_trace

_SAMPLING_ATTEMPTS = 20


def scheduled_function(source: ImportedFunction, config: Config, machine: Machine) -> Any:
    schedule = s_tir.Schedule(_module(source))
    if config.trace is None:
        _apply_default(schedule, machine)
    else:
        trace = json.loads(config.trace)
        check_trace(trace)
        s_tir.Trace.apply_json_to_schedule(trace, schedule)
    return schedule.mod["main"]


def sample_trace(source: ImportedFunction, target: Target, threads: int, seed: int) -> Config:
    from tvm.s_tir import meta_schedule as ms

    module, described = _module(source), tvm.target.Target(target.for_tvm(threads))
    # Plain "llvm" rules: the per-CPU ones only add int8 intrinsics. RewriteLayout is left out,
    # since it would change what the kernel's arguments mean.
    finishers = [
        ms.postproc.DisallowDynamicLoop(),
        ms.postproc.RewriteParallelVectorizeUnroll(),
        ms.postproc.RewriteReductionBlock(),
    ]
    rules = ms.ScheduleRule.create("llvm")
    # No CPU has custom rules; looking for them only prints warnings.
    rules = [rule for rule in rules if not isinstance(rule, ms.schedule_rule.ApplyCustomRule)]
    generator = ms.space_generator.PostOrderApply(
        sch_rules=rules, postprocs=finishers, mutator_probs={}
    )
    # TuneContext's Python constructor would spend half a minute importing GPU intrinsics.
    context = ms._ffi_api.TuneContext(module, described, generator, None, "main", 1, seed + 1, None)
    ms._ffi_api.TuneContextInitialize(context)
    sketches = generator.generate_design_space(module)
    for attempt in range(seed, seed + _SAMPLING_ATTEMPTS):
        schedule = s_tir.Schedule(module, seed=attempt % 2**30 + 1)
        sketch = sketches[attempt % len(sketches)].trace
        s_tir.Trace(sketch.insts, {}).apply_to_schedule(schedule, remove_postproc=True)
        schedule.enter_postproc()
        if all(finisher.apply(schedule) for finisher in finishers):
            text = json.dumps(schedule.trace.as_json(), default=lambda leaf: leaf.value)
            check_trace(json.loads(text))
            return Config.of_trace(json.loads(text))
    raise ValueError("MetaSchedule found no valid schedule")


def _module(source: ImportedFunction) -> Any:
    function = tvm.ir.load_json(source.function)
    return tvm.IRModule({"main": function.with_attr("global_symbol", "main")})


def _apply_default(schedule: Any, machine: Machine) -> None:
    """Inlines what can be, then vectorises each block's last axis and shares out the others.

    A step that TVM can't prove safe for some block is left out.
    """
    root = schedule.get_sblock("root")
    for block in schedule.get_child_blocks(root):
        with contextlib.suppress(s_tir.ScheduleError):
            schedule.compute_inline(block)
    for block in schedule.get_child_blocks(root):
        with contextlib.suppress(s_tir.ScheduleError):
            _spread(schedule, block, machine)


def _spread(schedule: Any, block: Any, machine: Machine) -> None:
    loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
    if len(loops) != len(axes):
        return
    long = [
        (loop, axis.iter_type == tirx.IterVar.DataPar)
        for loop, axis in zip(loops, axes, strict=True)
        if int(schedule.get(loop).extent) > 1
    ]
    spatial = [loop for loop, is_spatial in long if is_spatial]
    reduced = [loop for loop, is_spatial in long if not is_spatial]
    if not spatial:
        return
    extent = int(schedule.get(spatial[-1]).extent)
    lanes = max(lanes for lanes in range(1, machine.lanes + 1) if extent % lanes == 0)
    spatial[-1], vector = schedule.split(spatial[-1], [None, lanes])
    schedule.reorder(*spatial, *reduced, vector)
    if machine.threads > 1:
        schedule.parallel(spatial[0] if len(spatial) == 1 else schedule.fuse(*spatial))
    if lanes > 1:
        schedule.vectorize(vector)
