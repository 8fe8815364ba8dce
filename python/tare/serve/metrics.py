"""/metrics, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tare.answer import Piece
from tare.llm import LLM
from tare.serve.task import Choice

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
    "drafted_tokens": ("drafted_tokens", "Guesses at tokens that were checked."),
    "accepted_tokens": ("accepted_tokens", "Guesses that were right."),
    "preemptions": ("preemptions", "Times that an answer had to give up its pages."),
    "steps": ("steps", "Passes through the model."),
}


class Metrics(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.responses = Counter("tare_responses", "HTTP responses.", ["status"], registry=registry)
        self._first_token, self._token_gap = (
            Histogram(f"tare_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("time_to_first_token", "From joining the queue to the first token."),
                ("token_gap", "Between tokens; the mean, for those that are read together."),
            )
        )

    def observe(self, choice: Choice, piece: Piece) -> None:
        usage, gaps = piece.output.usage, len(piece.output.tokens)
        if not gaps:
            return
        if choice.timed is None:
            self._first_token.observe(usage.first_token_seconds)
            gaps -= 1
        seconds, choice.timed = usage.decode_seconds - (choice.timed or 0), usage.decode_seconds
        for _ in range(gaps):
            self._token_gap.observe(seconds / gaps)

    def collect(self) -> Iterator[Metric]:
        stats, info = self._llm.engine.stats(), self._llm.info
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, text) in table.items():
                yield family(f"tare_{name}", text, getattr(stats, field))
        share = stats.used_pages / stats.total_pages
        yield GaugeMetricFamily("tare_kv_cache_usage_ratio", "The share of pages in use.", share)
        yield GaugeMetricFamily("tare_weight_bytes", "The weights as held.", info.weight_bytes)
        yield GaugeMetricFamily("tare_dense_bytes", "The weights unpacked.", info.dense_bytes)
