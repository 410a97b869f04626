"""The farm's state as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from farm.report.results import SUSPENDED, Report

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STATES = ("starting", "ready", "busy", "cooling", "offline", "quarantined")
_DEVICE = ("device", "device_class")
_RESULT = ("model", "shapes", "digest", "key", "device_class", "threads", "allowed_precision")


def render(live: Mapping[str, Any], report: Report) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot([*_now(live), *_devices(report), *_results(report)]))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def _now(live: Mapping[str, Any]) -> Iterator[Metric]:
    states = GaugeMetricFamily(
        "farm_device_state", "1 for the state a device is in.", labels=("device", "key", "state")
    )
    heat = GaugeMetricFamily(
        "farm_device_temperature_celsius", "A device's temperature.", labels=("device", "key")
    )
    for device in live["devices"]:
        labels = (device["name"], device["key"])
        for state in _STATES:
            states.add_metric((*labels, state), device["state"] == state)
        if device.get("temperature") is not None:
            heat.add_metric(labels, device["temperature"])
    jobs = GaugeMetricFamily(
        "farm_jobs_running", "Runs that are going on, and not suspended.", labels=("key",)
    )
    running = Counter(job.get("key") for job in live["jobs"] if job["state"] != SUSPENDED)
    for key in sorted({device["key"] for device in live["devices"]}):
        jobs.add_metric((key,), running[key])
    yield from (states, heat, jobs)


def _devices(report: Report) -> Iterator[Metric]:
    trials = CounterMetricFamily("farm_trials", "Stored trials.", labels=_DEVICE)
    failures = CounterMetricFamily(
        "farm_trial_failures", "Stored trials that failed.", labels=(*_DEVICE, "kind")
    )
    for device in report.devices:
        trials.add_metric((device.name, device.device_class), device.trials)
        for kind, count in device.failures.items():
            failures.add_metric((device.name, device.device_class, kind), count)
    yield from (trials, failures)


def _results(report: Report) -> Iterator[Metric]:
    def gauge(name: str, meaning: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"farm_model_{name}", meaning, labels=_RESULT)

    tuned = gauge("latency_seconds", "The latest latency with the best configs.")
    default = gauge("default_latency_seconds", "The latest latency with default configs.")
    regressed = gauge("regressed", "1 if the latest timing is a confirmed regression.")
    still_slow = gauge("regression_open", "1 until the model is fast again, or that is accepted.")
    disturbed = gauge("disturbed", "1 if other work on the device slowed those latencies.")
    updated = gauge("updated_timestamp_seconds", "When the model was last tuned or timed.")
    for result in report.results:
        labels = [str(getattr(result, name)) for name in _RESULT]
        if result.latency_ms and result.default_latency_ms:
            tuned.add_metric(labels, result.latency_ms / 1e3)
            default.add_metric(labels, result.default_latency_ms / 1e3)
        regressed.add_metric(labels, result.regression is not None)
        still_slow.add_metric(labels, result.open_regression is not None)
        disturbed.add_metric(labels, result.disturbed)
        updated.add_metric(labels, datetime.fromisoformat(result.updated).timestamp())
    yield from (tuned, default, regressed, still_slow, disturbed, updated)
