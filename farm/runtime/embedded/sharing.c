// Shares a parallel loop among threads of unequal speed. Each has a stretch of the loop, the same
// one every time, since its cache may hold that data. It works through that from the front, and
// then through what is left of the others' from the back.
#include "internal.h"

#define PIECES 16         // of a stretch, for each thread that owns it
#define ONE_FROM_BACK (1 << 16)

void start_sharing(Sharing* sharing, Task* task, void* closure) {
  sharing->task = task;
  sharing->closure = closure;
  for (int i = 0; i < MOST_STRETCHES; ++i) atomic_init(&sharing->stretches[i].taken, 0);
}

int take_share(int thread, Group* threads, void* closure) {
  Sharing* sharing = closure;
  const int count = threads->task_count < MOST_STRETCHES ? threads->task_count : MOST_STRETCHES;
  const int length = PIECES * threads->task_count / count;
  Group pieces = {NULL, count * length};
  for (int away = 0; away < count; ++away) {
    const int stretch = (thread + away) % count;
    for (;;) {
      const int taken = atomic_fetch_add_explicit(&sharing->stretches[stretch].taken,
                                                  away ? ONE_FROM_BACK : 1, memory_order_relaxed);
      const int front = taken % ONE_FROM_BACK, back = taken / ONE_FROM_BACK;
      if (front + back >= length) break;
      const int piece = stretch * length + (away ? length - 1 - back : front);
      if (sharing->task(piece, &pieces, sharing->closure)) return -1;
    }
  }
  return 0;
}
