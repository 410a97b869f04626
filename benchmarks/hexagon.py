"""Runs an ONNX file on the emulated Hexagon of the `onnxruntime-qnn` package, for its answers."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import onnxruntime

from farm.precision.samples import Feed
from farm.verify.quantisation_error import Answers


def answers(data: bytes, feeds: Sequence[Feed]) -> Answers:
    """Fails if any node would fall back to the CPU. Qualcomm's libraries get their own process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_answers, data, feeds).result()


def _answers(data: bytes, feeds: Sequence[Feed]) -> Answers:
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == qnn.EP_NAME]
    options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path()})
    session = onnxruntime.InferenceSession(data, options, enable_fallback=False)
    return [session.run(None, dict(feed)) for feed in feeds]
