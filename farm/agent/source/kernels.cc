// The part of TVM's runtime that kernels call while they are timed: threads and scratch memory.
#include <runtime/cpu_device_api.cc>
#include <runtime/thread_pool.cc>
#include <runtime/threading_backend.cc>
#include <runtime/workspace_pool.cc>
