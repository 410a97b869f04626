// The part of ONNX Runtime's C API that the adapter calls. Its wheels have no headers.
//
// The API is a table of functions that only ever grows, so each function has a fixed place in it.
// A function that can fail gives NULL or a status.
#ifndef FARM_ORT_API_H_
#define FARM_ORT_API_H_

#include <stddef.h>
#include <stdint.h>

#define OLDEST_API 12  // the first that adds a provider by its name
#define PLUGIN_API 22  // the first that loads a provider from a library
#define LOG_WARNINGS 2
#define DEVICE_ALLOCATOR 0
#define DEFAULT_MEMORY 0

typedef struct OrtStatus Status;
typedef struct OrtEnv Env;
typedef struct OrtSession Session;
typedef struct OrtSessionOptions Options;
typedef struct OrtValue Value;
typedef struct OrtMemoryInfo Memory;
typedef struct OrtAllocator Allocator;
typedef struct OrtTensorTypeAndShapeInfo Form;
typedef struct OrtEpDevice Device;
typedef const char* Text;
typedef void Logger(void* closure, int severity, Text category, Text id, Text place, Text message);

typedef struct {
  void* const* (*GetApi)(uint32_t version);
  Text (*GetVersionString)(void);
} ApiBase;

// Each function's place, result, name and parameters.
#define FUNCTIONS(F)                                                                               \
  F(2, Text, GetErrorMessage, const Status*)                                                       \
  F(4, Status*, CreateEnvWithCustomLogger, Logger*, void*, int, Text, Env**)                       \
  F(7, Status*, CreateSession, const Env*, Text, const Options*, Session**)                        \
  F(9, Status*, Run, Session*, const void*, Text*, Value**, size_t, Text*, size_t, Value**)        \
  F(10, Status*, CreateSessionOptions, Options**)                                                  \
  F(14, Status*, EnableProfiling, Options*, Text)                                                  \
  F(24, Status*, SetIntraOpNumThreads, Options*, int)                                              \
  F(49, Status*, CreateTensorWithDataAsOrtValue, const Memory*, void*, size_t, const int64_t*,     \
    size_t, int, Value**)                                                                          \
  F(51, Status*, GetTensorMutableData, Value*, void**)                                             \
  F(60, Status*, GetTensorElementType, const Form*, int*)                                          \
  F(61, Status*, GetDimensionsCount, const Form*, size_t*)                                         \
  F(62, Status*, GetDimensions, const Form*, int64_t*, size_t)                                     \
  F(65, Status*, GetTensorTypeAndShape, const Value*, Form**)                                      \
  F(69, Status*, CreateCpuMemoryInfo, int, int, Memory**)                                          \
  F(78, Status*, GetAllocatorWithDefaultOptions, Allocator**)                                      \
  F(93, void, ReleaseStatus, Status*)                                                              \
  F(96, void, ReleaseValue, Value*)                                                                \
  F(99, void, ReleaseTensorTypeAndShapeInfo, Form*)                                                \
  F(110, Status*, SessionEndProfiling, Session*, Allocator*, char**)                               \
  F(125, Status*, GetAvailableProviders, char***, int*)                                            \
  F(216, Status*, SessionOptionsAppendExecutionProvider, Options*, Text, Text*, Text*, size_t)     \
  F(301, Status*, RegisterExecutionProviderLibrary, Env*, Text, Text)                              \
  F(303, Status*, GetEpDevices, const Env*, const Device* const**, size_t*)                        \
  F(304, Status*, SessionOptionsAppendExecutionProvider_V2, Options*, Env*, const Device* const*,  \
    size_t, Text*, Text*, size_t)                                                                  \
  F(312, Text, EpDevice_EpName, const Device*)

#define DECLARE(place, result, name, ...) \
  enum { name##Place = place };           \
  typedef result name##Type(__VA_ARGS__);
FUNCTIONS(DECLARE)

// It reads the table from a variable named `api`.
#define ORT(name) ((name##Type*)api[name##Place])

#endif  // FARM_ORT_API_H_
