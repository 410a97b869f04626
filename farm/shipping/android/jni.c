// The native methods of Native.java. The build defines FARM_CLASS as the path of that class, and
// FARM_PREFIX as the library's name and an underscore: a name alone, like linux, may be a macro.

// The functions are called by the library's own names, which no other model in the app shares.
#define JOIN(name, suffix) name##suffix
#define NAMED(name, suffix) JOIN(name, suffix)
#define farm_info NAMED(FARM_PREFIX, info)
#define farm_set_cache NAMED(FARM_PREFIX, set_cache)
#define farm_open NAMED(FARM_PREFIX, open)
#define farm_run NAMED(FARM_PREFIX, run)
#define farm_threads NAMED(FARM_PREFIX, threads)
#define farm_target NAMED(FARM_PREFIX, target)
#define farm_backend NAMED(FARM_PREFIX, backend)
#define farm_close NAMED(FARM_PREFIX, close)
#define farm_error NAMED(FARM_PREFIX, error)

#include <jni.h>
#include <stdlib.h>
#include <string.h>

#include "farm_api.h"

#define STATIC_METHOD JNIEnv *env __attribute__((unused)), jclass owner __attribute__((unused))

static FarmModel* model_of(jlong handle) { return (FarmModel*)(uintptr_t)handle; }

static void throw_new(JNIEnv* env, const char* kind, const char* message) {
  jclass found = (*env)->FindClass(env, kind);
  if (found) (*env)->ThrowNew(env, found, message);
}

// This and new_ints return NULL, with an exception pending, if Java is out of memory.
static jbyteArray new_bytes(JNIEnv* env, const char* text) {
  jsize length = (jsize)strlen(text);
  jbyteArray array = (*env)->NewByteArray(env, length);
  if (array) (*env)->SetByteArrayRegion(env, array, 0, length, (const jbyte*)text);
  return array;
}

static jintArray new_ints(JNIEnv* env, const jint* values, jsize count) {
  jintArray array = (*env)->NewIntArray(env, count);
  if (array) (*env)->SetIntArrayRegion(env, array, 0, count, values);
  return array;
}

static void copy_shape(const FarmTensor* tensor, jint* sizes) {
  for (int axis = 0; axis < tensor->rank; axis++) sizes[axis] = (jint)tensor->shape[axis];
}

static const FarmTensor* described(int signature, int index) {
  const FarmInfo* info = farm_info();
  const FarmSignature* found = &info->signatures[signature];
  return index < info->input_count ? &found->inputs[index]
                                   : &found->outputs[index - info->input_count];
}

// Android allows a call few local references, so none outlives its tensor's turn.
static int read_tensor(JNIEnv* env, jobjectArray data, jintArray types, jobjectArray shapes,
                       jsize index, FarmTensor* tensor) {
  jintArray shape = (*env)->GetObjectArrayElement(env, shapes, index);
  tensor->rank = (*env)->GetArrayLength(env, shape);
  if (tensor->rank > FARM_MAX_RANK) {
    throw_new(env, "java/lang/IllegalArgumentException", "A tensor has too many axes.");
    return 0;
  }
  jint sizes[FARM_MAX_RANK];
  (*env)->GetIntArrayRegion(env, shape, 0, tensor->rank, sizes);
  (*env)->DeleteLocalRef(env, shape);
  for (int axis = 0; axis < tensor->rank; axis++) tensor->shape[axis] = sizes[axis];
  (*env)->GetIntArrayRegion(env, types, index, 1, &tensor->type);

  jobject buffer = (*env)->GetObjectArrayElement(env, data, index);
  tensor->data = (*env)->GetDirectBufferAddress(env, buffer);
  tensor->bytes = (size_t)(*env)->GetDirectBufferCapacity(env, buffer);
  (*env)->DeleteLocalRef(env, buffer);
  return 1;
}

static int write_shape(JNIEnv* env, jobjectArray shapes, jsize index, const FarmTensor* tensor) {
  jint sizes[FARM_MAX_RANK];
  copy_shape(tensor, sizes);
  jintArray shape = new_ints(env, sizes, tensor->rank);
  if (!shape) return 0;
  (*env)->SetObjectArrayElement(env, shapes, index, shape);
  (*env)->DeleteLocalRef(env, shape);
  return 1;
}

static jintArray counts_method(STATIC_METHOD) {
  const FarmInfo* info = farm_info();
  jint counts[] = {info->signature_count, info->input_count, info->output_count};
  return new_ints(env, counts, 3);
}

static jbyteArray name_method(STATIC_METHOD, jint index) {
  return new_bytes(env, described(0, index)->name);
}

static jintArray layout_method(STATIC_METHOD, jint signature, jint index) {
  const FarmTensor* tensor = described(signature, index);
  jint layout[1 + FARM_MAX_RANK] = {tensor->type};
  copy_shape(tensor, layout + 1);
  return new_ints(env, layout, 1 + tensor->rank);
}

static jbyteArray error_method(STATIC_METHOD) { return new_bytes(env, farm_error()); }

static jlong address_method(STATIC_METHOD, jobject buffer) {
  return (jlong)(uintptr_t)(*env)->GetDirectBufferAddress(env, buffer);
}

static jint set_cache_method(STATIC_METHOD, jbyteArray path) {
  jbyte* text = (*env)->GetByteArrayElements(env, path, NULL);
  if (!text) return FARM_NO_RESOURCES;
  FarmStatus status = farm_set_cache((const char*)text);
  (*env)->ReleaseByteArrayElements(env, path, text, JNI_ABORT);
  return status;
}

static jint open_method(STATIC_METHOD, jint threads, jlongArray result) {
  FarmModel* model = NULL;
  FarmStatus status = farm_open(threads, &model);
  jlong handle = (jlong)(uintptr_t)model;
  (*env)->SetLongArrayRegion(env, result, 0, 1, &handle);
  return status;
}

static jint run_method(STATIC_METHOD, jlong handle, jint input_count, jobjectArray data,
                       jintArray types, jobjectArray shapes) {
  jsize count = (*env)->GetArrayLength(env, data);
  FarmTensor* tensors = calloc((size_t)count + 1, sizeof *tensors);
  if (!tensors) {
    throw_new(env, "java/lang/OutOfMemoryError", "No memory to describe the tensors.");
    return FARM_NO_RESOURCES;
  }
  int ok = 1;
  for (jsize i = 0; ok && i < count; i++) {
    ok = read_tensor(env, data, types, shapes, i, tensors + i);
  }
  FarmStatus status = FARM_BAD_ARGUMENT;
  if (ok) {
    FarmTensor* outputs = tensors + input_count;
    status = farm_run(model_of(handle), tensors, input_count, outputs, count - input_count);
  }
  ok = status == FARM_OK;
  for (jsize i = input_count; ok && i < count; i++) ok = write_shape(env, shapes, i, tensors + i);
  free(tensors);
  return status;
}

static jint threads_method(STATIC_METHOD, jlong handle) { return farm_threads(model_of(handle)); }

static jbyteArray target_method(STATIC_METHOD, jlong handle) {
  return new_bytes(env, farm_target(model_of(handle)));
}

static jbyteArray backend_method(STATIC_METHOD, jlong handle) {
  return new_bytes(env, farm_backend(model_of(handle)));
}

static void close_method(STATIC_METHOD, jlong handle) { farm_close(model_of(handle)); }

JNIEXPORT jint JNI_OnLoad(JavaVM* machine, void* reserved __attribute__((unused))) {
  static const JNINativeMethod methods[] = {
      {"counts", "()[I", (void*)counts_method},
      {"name", "(I)[B", (void*)name_method},
      {"layout", "(II)[I", (void*)layout_method},
      {"error", "()[B", (void*)error_method},
      {"address", "(Ljava/nio/ByteBuffer;)J", (void*)address_method},
      {"setCache", "([B)I", (void*)set_cache_method},
      {"open", "(I[J)I", (void*)open_method},
      {"run", "(JI[Ljava/nio/ByteBuffer;[I[[I)I", (void*)run_method},
      {"threads", "(J)I", (void*)threads_method},
      {"target", "(J)[B", (void*)target_method},
      {"backend", "(J)[B", (void*)backend_method},
      {"close", "(J)V", (void*)close_method},
  };
  JNIEnv* env;
  if ((*machine)->GetEnv(machine, (void**)&env, JNI_VERSION_1_6) != JNI_OK) return JNI_ERR;
  jclass owner = (*env)->FindClass(env, FARM_CLASS);
  jint count = sizeof methods / sizeof *methods;
  if (!owner || (*env)->RegisterNatives(env, owner, methods, count) != JNI_OK) return JNI_ERR;
  return JNI_VERSION_1_6;
}
