import pytest

from farm.ir.traces import MAX_INSTRUCTIONS, check_trace

SCHEDULE = [
    ["GetSBlock", [], ["T_matmul", "main"], ["b0"]],
    ["Annotate", ["b0", '"SSRSRS"'], ["meta_schedule.tiling_structure"], []],
    ["GetLoops", ["b0"], [], ["l1", "l2"]],
    ["SamplePerfectTile", ["l1"], [2, 64], ["v3", "v4"]],
    ["Split", ["l1", "None", "v4"], [True, False], ["l5", "l6"]],
    ["CacheWrite", ["b0", []], [0, "global"], ["b7"]],
    ["SampleCategorical", [], [[0, 16], [0.5, 0.5]], ["v8"]],
    ["EnterPostproc", [], [], []],
    ["Annotate", ["l5", "v8"], ["pragma_auto_unroll_max_step"], []],
]


def test_a_cpu_schedule_passes_unchanged():
    trace = [SCHEDULE, [[3, [4, 16]], [6, 1]]]
    before = repr(trace)
    check_trace(trace)
    assert repr(trace) == before


@pytest.mark.parametrize(
    "instruction",
    [
        ["Annotate", ["l1", '"define i32 @f() {}"'], ["pragma_import_llvm"], []],
        ["Annotate", ["l1", 1], ["pragma_import_c"], []],
        ["Annotate", ["l1", '"text"'], ["pragma_unroll_explicit"], []],
        ["Annotate", ["b0", '"S; exit"'], ["meta_schedule.tiling_structure"], []],
        ["Annotate", ["b0", {"pragma_import_llvm": "x"}], ["meta_schedule.parallel"], []],
        ["Split", ["l1", '{"root_index": 0}'], [1, 0], ["l2"]],
        ["Reorder", [['{"root_index": 0}']], [], []],
        ["Tensorize", ["b0"], ["an_intrinsic", 1], []],
        ["TransformLayout", ["b0", "{}"], [0, 0, None, 0], []],
        ["CacheWrite", ["b0", []], [0, "shared"], ["b1"]],
        ["GetSBlock", [], ['a"\n', "main"], ["b0"]],
        ["GetLoops", ["b0"], [], ["not a name"]],
        ["Fuse", ["l1"], [float("inf")], ["l2"]],
        ["Fuse", ["l1"]],
    ],
    ids=str,
)
def test_anything_else_is_refused(instruction):
    with pytest.raises(ValueError, match="trace"):
        check_trace([[*SCHEDULE, instruction], []])


@pytest.mark.parametrize(
    "trace",
    [
        None,
        "[[], []]",
        [SCHEDULE],
        [SCHEDULE, [[99, 1]]],
        [SCHEDULE, [[3, "text"]]],
        [[SCHEDULE[0]] * (MAX_INSTRUCTIONS + 1), []],
    ],
)
def test_a_malformed_trace_is_refused(trace):
    with pytest.raises(ValueError, match="trace"):
        check_trace(trace)
