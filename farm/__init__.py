"""A tuning farm for Apache TVM. These names are its Python API; all else may change."""

import importlib
import os
from typing import TYPE_CHECKING

from farm.errors import FarmError, InputError
from farm.version import __version__

if TYPE_CHECKING:
    from farm.api.benching import BenchResult, bench
    from farm.api.building import BuildResult, build
    from farm.api.comparing import CompareResult, compare
    from farm.api.evaluating import EvalResult, evaluate
    from farm.api.exporting import QuantisedFile, export
    from farm.api.gating import CheckResult, check
    from farm.api.records import ExportResult, export_records, import_records
    from farm.api.results import accept_regressions, results
    from farm.api.running import RunResult, run
    from farm.api.tasks import TaskList, tasks
    from farm.api.tuning import tune
    from farm.api.tvm_device import TvmDevice, tvm_device
    from farm.report.results import Report
    from farm.runtime.loaded import LoadedModel, load
    from farm.store.importing import FileResult
    from farm.tuning.progress import Progress, TuneResult
    from farm.vision.images import Preprocessing

# ONNX Runtime reads this when it is imported. Otherwise it reports the models that it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "BenchResult",
    "BuildResult",
    "CheckResult",
    "CompareResult",
    "EvalResult",
    "ExportResult",
    "FarmError",
    "FileResult",
    "InputError",
    "LoadedModel",
    "Preprocessing",
    "Progress",
    "QuantisedFile",
    "Report",
    "RunResult",
    "TaskList",
    "TuneResult",
    "TvmDevice",
    "__version__",
    "accept_regressions",
    "bench",
    "build",
    "check",
    "compare",
    "evaluate",
    "export",
    "export_records",
    "import_records",
    "load",
    "results",
    "run",
    "tasks",
    "tune",
    "tvm_device",
]

# Each is imported on first use, so that `import farm`, and with it every command, starts at once.
_MODULES = {
    "BenchResult": "farm.api.benching",
    "BuildResult": "farm.api.building",
    "CompareResult": "farm.api.comparing",
    "CheckResult": "farm.api.gating",
    "EvalResult": "farm.api.evaluating",
    "ExportResult": "farm.api.records",
    "FileResult": "farm.store.importing",
    "LoadedModel": "farm.runtime.loaded",
    "Preprocessing": "farm.vision.images",
    "Progress": "farm.tuning.progress",
    "QuantisedFile": "farm.api.exporting",
    "Report": "farm.report.results",
    "RunResult": "farm.api.running",
    "TaskList": "farm.api.tasks",
    "TuneResult": "farm.tuning.progress",
    "TvmDevice": "farm.api.tvm_device",
    "accept_regressions": "farm.api.results",
    "bench": "farm.api.benching",
    "build": "farm.api.building",
    "compare": "farm.api.comparing",
    "check": "farm.api.gating",
    "evaluate": "farm.api.evaluating",
    "export": "farm.api.exporting",
    "export_records": "farm.api.records",
    "import_records": "farm.api.records",
    "load": "farm.runtime.loaded",
    "results": "farm.api.results",
    "run": "farm.api.running",
    "tasks": "farm.api.tasks",
    "tune": "farm.api.tuning",
    "tvm_device": "farm.api.tvm_device",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'farm' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__():
        return __all__
