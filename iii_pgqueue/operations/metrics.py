"""The queues' figures in Prometheus's format."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from iii_pgqueue.db.reports import Reports, Row
from iii_pgqueue.errors import IIIError
from iii_pgqueue.operations.cache import Cache

_STATUSES = ("scheduled", "queued", "running", "retrying", "suspended", "dead")
_BY_QUEUE = {
    "oldest_queued_age_seconds": "How long the oldest queued job has been due; 0 with none.",
    "paused": "1 while the queue is paused.",
    "concurrency": "The most attempts that may run at once.",
    "workers": "Live worker processes that serve the queue.",
    "held_groups": "FIFO groups that a dead job holds.",
    "unhandled_jobs": "Waiting jobs whose function no live worker of the queue has.",
    "finished_per_second": "Jobs completed, over the last minute.",
}
_COUNTERS = {
    "completed": ("iii_jobs_completed", "Jobs that completed."),
    "failed": ("iii_attempts_failed", "Attempts that failed, were rejected, timed out or crashed."),
    "died": ("iii_jobs_died", "Jobs that went to the dead letters."),
}
_HISTOGRAMS = {"wait": "From when an attempt was due to its start.", "run": "An attempt's length."}
# Times are stored rounded up to two digits, so only such bounds give exact counts.
_BOUNDS_MS = (5, 25, 100, 250, 1000, 2500, 10_000, 30_000, 60_000, 300_000, 1_800_000, 3_600_000)


class Metrics:
    """Figures of the whole database, which every worker reports alike."""

    def __init__(self, reports: Reports | None, supervisor: str) -> None:
        self._reports = reports
        self._supervisor = supervisor
        self._cache = Cache()
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        try:
            gauges = [] if self._reports is None else list(self._read(self._reports))
        except IIIError:
            gauges = []  # a gap in a graph is better than stale figures
        yield GaugeMetricFamily("iii_database_up", "1 if the database answered.", bool(gauges))
        yield from gauges

    def _read(self, reports: Reports) -> Iterator[Metric]:
        processes = reports.processes(self._supervisor)
        yield GaugeMetricFamily("iii_worker_processes", "This worker's live processes.", processes)
        (queues, totals), age = self._cache.get("", lambda: (reports.queues(), reports.totals()))
        yield GaugeMetricFamily("iii_reading_age_seconds", "The age of the queues' figures.", age)

        jobs = GaugeMetricFamily("iii_queue_jobs", "Jobs by status.", labels=["queue", "status"])
        wait = GaugeMetricFamily(
            "iii_queue_wait_seconds",
            "From due to started, of the attempts that ended in the last minute.",
            labels=["queue", "percentile"],
        )
        gauges = {
            name: GaugeMetricFamily(f"iii_queue_{name}", words, labels=["queue"])
            for name, words in _BY_QUEUE.items()
        }
        for queue in queues:
            name, point = queue["queue"], totals["minute"].get(queue["queue"], {})
            for status in _STATUSES:
                jobs.add_metric([name, status], queue[status])
            for percentile in ("50", "95"):
                if (seconds := point.get(f"wait_p{percentile}")) is not None:
                    wait.add_metric([name, percentile], seconds)
            for key, value in _figures(queue, point).items():
                gauges[key].add_metric([name], value)
        yield from (jobs, wait, *gauges.values())
        yield from _by_function(totals["totals"])


def _by_function(rows: list[Row]) -> Iterator[Metric]:
    labels = ["queue", "function_id"]
    for key, (name, words) in _COUNTERS.items():
        counter = CounterMetricFamily(name, words, labels=labels)
        for row in rows:
            counter.add_metric([row[label] for label in labels], row[key])
        yield counter
    for key, words in _HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"iii_attempt_{key}_seconds", words, labels=labels)
        for row in rows:
            buckets = _buckets(row[f"{key}s"] or {})
            histogram.add_metric([row[label] for label in labels], buckets, row[f"{key}_sum"])
        yield histogram


def _buckets(stored: dict[str, int]) -> list[tuple[str, float]]:
    counts = [(int(ms), count) for ms, count in stored.items()]
    within = [(str(top / 1000), sum(n for ms, n in counts if ms <= top)) for top in _BOUNDS_MS]
    return [*within, ("+Inf", sum(stored.values()))]


def _figures(queue: Row, point: Row) -> dict[str, float]:
    return {
        "oldest_queued_age_seconds": queue["oldest_queued_age"] or 0,
        "paused": queue["paused"],
        "concurrency": queue["settings"]["concurrency"],
        "workers": queue["workers"],
        "held_groups": queue["held_groups"],
        "unhandled_jobs": sum(each["jobs"] for each in queue["unhandled"]),
        "finished_per_second": point.get("completed", 0) / 60,
    }
