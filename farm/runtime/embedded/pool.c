// The threads of one FarmModel. Task n of every loop goes to worker n.
// No thread's affinity is ever set.
#include <linux/futex.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

#define SPINS 1000           // before a waiting thread starts to yield its core
#define AWAKE_SECONDS 0.002  // bridges the serial kernels between two parallel ones
#define STACK_BYTES (8 << 20)

enum { IDLE, ASLEEP, OFFERED, QUIT };

typedef struct {
  _Alignas(ALIGNMENT) atomic_int state;
  int number;
  Pool* pool;
  pthread_t thread;
  atomic_int id;  // the system's number for it, once it has started
} Worker;

struct Pool {
  Task* task;
  void* closure;
  Group group;
  pid_t process;
  _Alignas(ALIGNMENT) atomic_int pending;
  Worker workers[];  // The first stands for the caller, and has no thread.
};

static void wait_a_moment(unsigned round) {
  if (round >= SPINS) {
    sched_yield();
    return;
  }
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static void tell(Worker* worker, int state) {
  if (atomic_exchange(&worker->state, state) == ASLEEP) {
    syscall(SYS_futex, &worker->state, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
  }
}

static void run_if_unclaimed(Worker* worker) {
  Pool* pool = worker->pool;
  int offered = OFFERED;
  if (!atomic_compare_exchange_strong(&worker->state, &offered, IDLE)) return;
  pool->task(worker->number, &pool->group, pool->closure);
  atomic_fetch_sub(&pool->pending, 1);
}

static void wait_for_news(Worker* worker) {
  double bedtime = 0;
  for (unsigned round = 0; atomic_load(&worker->state) == IDLE; ++round) {
    wait_a_moment(round);
    if (round == SPINS) bedtime = seconds_on(CLOCK_MONOTONIC) + AWAKE_SECONDS;
    if (round > SPINS && seconds_on(CLOCK_MONOTONIC) > bedtime) {
      int idle = IDLE;
      atomic_compare_exchange_strong(&worker->state, &idle, ASLEEP);
    }
  }
  while (atomic_load(&worker->state) == ASLEEP) {
    syscall(SYS_futex, &worker->state, FUTEX_WAIT_PRIVATE, ASLEEP, NULL, NULL, 0);
  }
}

static void* work(void* argument) {
  Worker* worker = argument;
  atomic_store(&worker->id, syscall(SYS_gettid));
  while (atomic_load(&worker->state) != QUIT) {
    run_if_unclaimed(worker);
    wait_for_news(worker);
  }
  return NULL;
}

static bool start_worker(Worker* worker) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  // The app's signals are for the app's threads. A crash must still reach its reporter.
  sigset_t blocked, before;
  sigfillset(&blocked);
  static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS};
  for (size_t i = 0; i < sizeof(faults) / sizeof(*faults); ++i) sigdelset(&blocked, faults[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  const bool started = pthread_create(&worker->thread, &attributes, work, worker) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return started;
}

Pool* start_pool(int threads) {
  const size_t bytes = sizeof(Pool) + threads * sizeof(Worker);
  void* memory;
  if (posix_memalign(&memory, ALIGNMENT, bytes)) return NULL;
  Pool* pool = memset(memory, 0, bytes);
  pool->process = getpid();
  for (pool->group.task_count = 1; pool->group.task_count < threads; ++pool->group.task_count) {
    Worker* worker = &pool->workers[pool->group.task_count];
    worker->number = pool->group.task_count;
    worker->pool = pool;
    if (!start_worker(worker)) {
      stop_pool(pool);
      return NULL;
    }
  }
  return pool;
}

void run_in_pool(Pool* pool, Task* task, void* closure) {
  const int threads = pool->group.task_count;
  pool->task = task;
  pool->closure = closure;
  atomic_store(&pool->pending, threads - 1);
  for (int i = 1; i < threads; ++i) tell(&pool->workers[i], OFFERED);
  task(0, &pool->group, closure);
  // A worker that hasn't begun by now has no core.
  for (int i = 1; i < threads; ++i) run_if_unclaimed(&pool->workers[i]);
  for (unsigned round = 0; atomic_load(&pool->pending); ++round) wait_a_moment(round);
}

pid_t thread_of(const Pool* pool, int worker) {
  while (!atomic_load(&pool->workers[worker].id)) sched_yield();
  return atomic_load(&pool->workers[worker].id);
}

void stop_pool(Pool* pool) {
  for (int i = 1; i < pool->group.task_count && pool->process == getpid(); ++i) {
    tell(&pool->workers[i], QUIT);
    pthread_join(pool->workers[i].thread, NULL);
  }
  free(pool);
}
