"""What /metrics shows."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .jobs import Report

_PREFIX = "optimum_ext_"
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]
_OUTCOMES = ("finished", "aborted", "failed", "refused")


class Metrics(Collector):
    """`reports` and `loads` are the dispatcher's own lists, by replica."""

    def __init__(self, reports: Sequence[Report], loads: Sequence[int]) -> None:
        self._reports, self._loads = reports, loads
        self.registry = registry = CollectorRegistry()

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"{_PREFIX}{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        self.first_token = seconds("time_to_first_token", "From a request's arrival to a choice's first token.")
        self.between_tokens = seconds("time_between_tokens", "From a choice's token to its next.")
        self.duration = seconds("request_duration", "From a request's arrival to its last token.")
        self.requests = counter("requests", "Valid requests, by how they ended.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts.")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that were found in the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        for outcome in _OUTCOMES:
            self.requests.labels(outcome)
        registry.register(self)
        ProcessCollector(registry=registry)

    def collect(self) -> Iterator[Metric]:
        each = [list(_figures(*pair)) for pair in zip(self._reports, self._loads, strict=True)]
        for figures in zip(*each, strict=True):
            name, meaning, _ = figures[0]
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(_PREFIX + name, meaning, labels=["replica"])
            for replica, (_, _, value) in enumerate(figures):
                family.add_metric([str(replica)], value)
            yield family


def _figures(report: Report, load: int) -> Iterator[tuple[str, str, int]]:
    stats = report.stats
    yield "engine_up", "Whether the engine lives.", report.death is None
    yield "running_sequences", "Sequences in the engine's batch.", report.running
    yield "waiting_sequences", "Sequences in the queue.", max(0, load - report.running)
    yield "kv_pages", "Pages in the KV pool.", stats.total_pages
    yield "kv_free_pages", "Pages that no sequence holds, cached ones too.", stats.free_pages
    yield "kv_pinned_pages", "Pages of the system prompt.", stats.pinned_pages
    yield "preemptions_total", "Sequences that gave up their pages.", stats.preemptions
    yield "evictions_total", "Cached pages that were reused.", stats.evictions
    yield "draft_tokens_total", "Speculation's guesses.", stats.draft_tokens
    yield "accepted_tokens_total", "Guesses that were right.", stats.accepted_tokens
    yield "remote_prefills_total", "Prompts that the prefill node encoded.", report.prefills[0]
    yield "fallback_prefills_total", "Prompts that the prefill node didn't encode.", report.prefills[1]
