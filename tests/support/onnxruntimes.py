"""Stand-ins for builds of ONNX Runtime. Each passes on to the library of the installed wheel."""

import hashlib
import io
import os
import subprocess
import zipfile
from pathlib import Path

from farm.providers import packages
from tests.support.tools import require

_ARTIFACT = f"{packages.VERSION}/onnxruntime-android-{packages.VERSION}.aar"
AAR = f"/com/microsoft/onnxruntime/onnxruntime-android/{_ARTIFACT}"
_SOURCE = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
typedef struct { void** (*api)(unsigned); const char* (*version)(void); } Base;
static Base base, *real;
static void* table[320];
%s
static void** api(unsigned version) {
  memcpy(table, real->api(version), sizeof(table));
  %s
  return table;
}
Base* OrtGetApiBase(void) {
  real = ((Base* (*)(void))dlsym(dlopen("%s", RTLD_NOW), "OrtGetApiBase"))();
  base = (Base){api, real->version};
  return &base;
}
"""
_RUN = """
static int left = %d;
static void* run(void* a, void* b, void* c, void* d, size_t e, void* f, size_t g, void** h) {
  if (!left--) abort();
  void* status = ((__typeof__(&run))real->api(12)[9])(a, b, c, d, e, f, g, h);
  float* data;
  ((void* (*)(void*, float**))table[51])(h[0], &data);
  data[0] += %f;
  return status;
}
"""
_NOTE_PROVIDER = """
static void* add(void* options, char* name, char** keys, char** values, size_t count) {
  FILE* file = fopen("%s", "w");
  fputs(name, file);
  for (size_t i = 0; i < count; ++i) fprintf(file, " %%s=%%s", keys[i], values[i]);
  fclose(file);
  fputs("Failed to find an accelerator\\n", stderr);
  return NULL;
}
"""


def real_library():
    return next(p for p in packages.installed("onnxruntime") if ".so." in p.name)


def compiled(source, name="own.so"):
    build = [require("cc"), "-shared", "-fPIC", "-o", name, "-x", "c", "-"]
    subprocess.run(build, input=source, text=True, check=True)
    return Path(name).absolute()


def faulty(crashes_after=-1, error=0.0):
    """It crashes after so many passes, or adds the `error` to the first output's first value."""
    return compiled(_SOURCE % (_RUN % (crashes_after, error), "table[9] = run;", real_library()))


def with_idle_provider(record):
    """It writes any provider's name and options to `record`, and then runs on the CPU."""
    return compiled(_SOURCE % (_NOTE_PROVIDER % record, "table[216] = add;", real_library()))


def too_old():
    return compiled(_SOURCE % ("", "return NULL;", real_library()))


def archive(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as opened:
        for name, data in members.items():
            opened.writestr(name, data)
    return content.getvalue()


def maven_files(abi):
    """A repository's files. The AAR is laid out like Microsoft's."""
    members = {
        "classes.jar": b"",
        f"jni/{abi}/libonnxruntime.so": faulty().read_bytes(),
        f"jni/{abi}/libonnxruntime4j_jni.so": b"for Java",
        "jni/armeabi-v7a/libonnxruntime.so": b"another ABI's",
    }
    aar = archive(members)
    return {AAR: aar, f"{AAR}.sha1": hashlib.sha1(aar).hexdigest().encode() + b"\n"}


def qemu_root():
    """For QEMU's -L. ONNX Runtime for Arm crashes if it reads this machine's /proc/cpuinfo."""
    root = Path("root").absolute()
    (root / "proc").mkdir(parents=True)
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    core = "CPU implementer : 0x41\nCPU architecture: 8\nCPU variant : 0x4\nCPU part : 0xd0b\n"
    cores = (f"processor : {n}\n{core}CPU revision : 1\n\n" for n in range(os.cpu_count()))
    (root / "proc/cpuinfo").write_text("".join(cores))
    return root
