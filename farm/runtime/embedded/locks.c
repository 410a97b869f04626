// Locks that a child of fork can take, though a thread that the child lacks was holding them.
#include <sched.h>
#include <unistd.h>

#include "internal.h"

bool acquire(Lock* lock) {
  const int process = getpid();
  int known = atomic_load(&lock->process);
  // A negative number stands for the thread of that process that is making the mutex.
  if (abs(known) != process && atomic_compare_exchange_strong(&lock->process, &known, -process)) {
    pthread_mutex_init(&lock->mutex, NULL);
    pthread_mutex_lock(&lock->mutex);
    atomic_store(&lock->process, process);
    return known != 0;
  }
  while (atomic_load(&lock->process) != process) sched_yield();
  pthread_mutex_lock(&lock->mutex);
  return false;
}

void let_go(Lock* lock) { pthread_mutex_unlock(&lock->mutex); }
