"""OpenCV's DNN module and CLBlast, on the first OpenCL device, as calls that give their answers."""

import ctypes
import ctypes.util
import os
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

from benchmarks.runtimes import Call
from benchmarks.subjects import Subject
from farm.ir.target import Gpu
from farm.networks.network import Array

_ANY_DEVICE, _READ_WRITE = 0xFFFFFFFF, 1
_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112


def opencv(subject: Subject, gpu: Gpu) -> Call:
    """It has one thread, so whatever it leaves to its CPU code is done by the caller's."""
    os.environ["OPENCV_OPENCL_DEVICE"] = f":{'CPU' if gpu.is_cpu else 'GPU'}:"
    os.environ["OPENCV_DNN_OPENCL_ALLOW_ALL_DEVICES"] = "1"  # or it takes only Intel's GPUs
    import cv2

    cv2.setNumThreads(1)
    if (name := cv2.ocl.Device_getDefault().name()) != gpu.name:
        raise RuntimeError(f"OpenCV chose the device {name!r}")
    network = cv2.dnn.readNetFromONNX(str(subject.static_file()))
    network.setPreferableBackend(cv2.dnn.DNN_BACKEND_OPENCV)
    network.setPreferableTarget(cv2.dnn.DNN_TARGET_OPENCL)
    (image,) = subject.sample().inputs.values()

    def call() -> list[Any]:
        network.setInput(image)
        return [network.forward()]

    return call


def clblast(left: Array, weights: Array) -> dict[str, Call]:
    """For each layout of the weights, which stay on the device, as a library's do."""
    cl, blast = (ctypes.CDLL(ctypes.util.find_library(name)) for name in ("OpenCL", "clblast"))
    for name in ("clCreateContext", "clCreateCommandQueue", "clCreateBuffer"):
        getattr(cl, name).restype = c_void_p
    platform, device = c_void_p(), c_void_p()
    cl.clGetPlatformIDs(1, byref(platform), None)
    cl.clGetDeviceIDs(platform, c_uint64(_ANY_DEVICE), 1, byref(device), None)
    context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))
    queue = c_void_p(cl.clCreateCommandQueue(context, device, c_uint64(0), None))
    result = np.zeros((len(left), weights.shape[1]), np.float32)

    def copy(function: Any, buffer: c_void_p, array: Array, waits: bool) -> None:
        size, place = c_size_t(array.nbytes), c_void_p(array.ctypes.data)
        function(queue, buffer, waits, c_size_t(0), size, place, 0, None, None)

    def on_device(array: Array) -> c_void_p:
        size = c_size_t(array.nbytes)
        buffer = c_void_p(cl.clCreateBuffer(context, c_uint64(_READ_WRITE), size, None, None))
        copy(cl.clEnqueueWriteBuffer, buffer, array, True)
        return buffer

    a, c = on_device(left), on_device(result)
    m, k, n, zero, one = map(c_size_t, (*left.shape, weights.shape[1], 0, 1))

    def product(layout: int, stored: Array) -> Call:
        b, (rows, pitch) = on_device(stored), map(c_size_t, stored.shape)

        def call() -> list[Any]:
            copy(cl.clEnqueueWriteBuffer, a, left, False)
            if len(left) == 1:
                how = _ROW_MAJOR, _AS_IS + _TRANSPOSED - layout, rows, pitch, c_float(1)
                operands = b, zero, pitch, a, zero, one, c_float(0), c, zero, one
                blast.CLBlastSgemv(*how, *operands, byref(queue), None)
            else:
                how = _ROW_MAJOR, _AS_IS, layout, m, n, k, c_float(1)
                operands = a, zero, k, b, zero, pitch, c_float(0), c, zero, n
                blast.CLBlastSgemm(*how, *operands, byref(queue), None)
            copy(cl.clEnqueueReadBuffer, c, result, True)
            return [result]

        return call

    return {
        "as is": product(_AS_IS, weights),
        "transposed": product(_TRANSPOSED, np.ascontiguousarray(weights.T)),
    }
