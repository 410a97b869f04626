"""embedded/sharing.c on real threads, of which one is held up."""

import ctypes
import threading

import pytest

from farm.devices.local import local_class
from farm.runtime import embedded
from farm.settings import Settings
from farm.toolchains import toolchain_for

TASK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
SOURCE = """
#include "internal.h"
static Sharing sharing;
void start(Task* task) { start_sharing(&sharing, task, NULL); }
int work(int thread, int count) { return take_share(thread, &(Group){NULL, count}, &sharing); }
"""


@pytest.fixture
def runtime(tmp_path):
    toolchain = toolchain_for(local_class().target, Settings())
    (tmp_path / "loop.c").write_text(SOURCE)
    flags = f"-I{embedded.FOLDER}", *embedded.ffi_headers()
    toolchain.compile_c(tmp_path / "loop.c", tmp_path / "loop.o", *flags)
    toolchain.link(
        [tmp_path / "loop.o", *embedded.candidate_objects(toolchain)], tmp_path / "loop.so"
    )
    return ctypes.CDLL(str(tmp_path / "loop.so"))


@pytest.mark.parametrize("count", [2, 5, 20])
def test_the_others_take_a_slow_threads_work(runtime, count):
    done, is_busy, others_ended = [], threading.Event(), threading.Event()

    @TASK
    def task(piece, group, closure):
        done.append((piece, threading.current_thread()))
        if threading.current_thread() is slow:
            is_busy.set()
            others_ended.wait(60)
        return 0

    runtime.start(task)
    slow, *others = (threading.Thread(target=runtime.work, args=(n, count)) for n in range(count))
    slow.start()
    is_busy.wait(60)
    for thread in others:
        thread.start()
    for thread in others:
        thread.join()
    others_ended.set()
    slow.join()
    assert sorted(piece for piece, _ in done) == list(range(16 * count))
    assert [piece for piece, thread in done if thread is slow] == [0]
