"""/metrics, for Prometheus."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tare._native import Usage
from tare.llm.api import LLM

_SECONDS = [digit * 10.0**power for power in range(-3, 2) for digit in (1, 2.5, 5)]
_GAUGES = {
    "requests_waiting": ("queued", "Answers in the queue."),
    "requests_running": ("running", "Answers that hold KV pages."),
    "kv_pages_used": ("used_pages", "KV pages held by answers."),
    "kv_pages_cached": ("cached_pages", "KV pages held by the prefix cache alone."),
    "kv_pages": ("total_pages", "KV pages in the pool."),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "prefix_cache_hit_tokens": ("cached_tokens", "Prompt tokens that came from the cache."),
    "generated_tokens": ("generated_tokens", "Tokens generated."),
    "drafted_tokens": ("drafted_tokens", "Draft tokens that were verified."),
    "accepted_tokens": ("accepted_tokens", "Draft tokens that were accepted."),
    "preemptions": ("preemptions", "Times that an answer had to give up its pages."),
    "steps": ("steps", "Passes through the model."),
}


@dataclass
class Pace:
    """How much of an answer the metrics have seen."""

    tokens: int = 0
    seconds: float = 0


class _Histogram:
    """Unlike the library's, it counts many equal values at the cost of one."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text = f"tare_{name}_seconds", text
        self._counts, self._sum = [0] * (len(_SECONDS) + 1), 0.0

    def observe(self, total_seconds: float, count: int) -> None:
        self._counts[bisect_left(_SECONDS, total_seconds / count)] += count
        self._sum += total_seconds

    def family(self) -> Metric:
        bounds = map(floatToGoString, [*_SECONDS, float("inf")])
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._text, buckets, self._sum)


class Metrics(Collector):
    def __init__(self, llms: Sequence[LLM]) -> None:
        """The figures of several models are added up."""
        self._llms = llms
        self._first_token = _Histogram(
            "time_to_first_token", "From joining the queue to the first token."
        )
        self._token_gap = _Histogram(
            "token_gap", "Between tokens; the mean, for those that are read together."
        )
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.responses = Counter("tare_responses", "HTTP responses.", ["status"], registry=registry)

    def observe(self, pace: Pace, usage: Usage) -> None:
        tokens, seconds = usage.generated_tokens, usage.decode_seconds
        if tokens and not pace.tokens:
            self._first_token.observe(usage.first_token_seconds, 1)
            pace.tokens = 1
        if tokens > pace.tokens:
            self._token_gap.observe(seconds - pace.seconds, tokens - pace.tokens)
            pace.tokens, pace.seconds = tokens, seconds

    def collect(self) -> Iterator[Metric]:
        stats, infos = [llm.engine.stats() for llm in self._llms], [llm.info for llm in self._llms]
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, text) in table.items():
                yield family(f"tare_{name}", text, _total(stats, field))
        yield self._first_token.family()
        yield self._token_gap.family()
        share = _total(stats, "used_pages") / _total(stats, "total_pages")
        yield GaugeMetricFamily("tare_kv_cache_usage_ratio", "The share of pages in use.", share)
        yield GaugeMetricFamily(
            "tare_weight_bytes", "The weights as held.", _total(infos, "weight_bytes")
        )
        yield GaugeMetricFamily(
            "tare_dense_bytes", "The weights unpacked.", _total(infos, "dense_bytes")
        )


def _total(records: Sequence[object], field: str) -> int:
    return sum(getattr(record, field) for record in records)
