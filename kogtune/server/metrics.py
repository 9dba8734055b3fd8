"""The server's Prometheus metrics."""

from collections.abc import Callable, Iterator
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from kogtune.engine.runtime.reply import Reply
from kogtune.engine.runtime.scheduler import SchedulerStats
from kogtune.server.errors import ApiError

Outcome = Literal["completed", "cancelled", "refused", "queue_full", "failed"]

_TOKENS = {
    "prompt": "Tokens in prompts.",
    "cached": "Tokens in prompts that needed no prefill.",
    "reply": "Tokens in replies.",
}
_FIRST_TOKEN_S = 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 20
_QUEUE_S = 0.001, *_FIRST_TOKEN_S, 60, 300
_TOKENS_PER_S = 10, 20, 50, 100, 200, 500, 1000, 1500, 2000, 3000, 5000, 10_000


def outcome_of(error: ApiError) -> Outcome:
    return "failed" if error.status >= 500 else "queue_full" if error.status == 429 else "refused"


class _SchedulerCollector(Collector):
    """Reports the scheduler's load. A scrape reads it once, so that the pages add up."""

    def __init__(self, stats: Callable[[], SchedulerStats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield GaugeMetricFamily("kogtune_requests_running", "Requests that are in the batch.", stats.running)
        yield GaugeMetricFamily("kogtune_requests_waiting", "Requests that wait for a place or pages.", stats.waiting)
        yield CounterMetricFamily("kogtune_preemptions", "Times that a request gave its pages up.", stats.preemptions)
        pages = GaugeMetricFamily("kogtune_kv_pages", "Pages of the KV pool, by state.", labels=["state"])
        pages.add_metric(["used"], stats.used_pages)
        pages.add_metric(["cached"], stats.cached_pages)
        pages.add_metric(["free"], stats.pool_pages - 1 - stats.used_pages - stats.cached_pages)  # less the null page
        yield pages


class _InfoCollector(Collector):
    """Reports what the server runs. The config's source can change between scrapes."""

    def __init__(self, labels: Callable[[], dict[str, str]]) -> None:
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("kogtune", "The versions, the card and the config's source.", self._labels())


class Metrics:
    def __init__(
        self,
        admitted: Callable[[], int],
        is_healthy: Callable[[], bool],
        stats: Callable[[], SchedulerStats],
        info: Callable[[], dict[str, str]],
    ) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_SchedulerCollector(stats))
        registry.register(_InfoCollector(info))
        Gauge("kogtune_requests_admitted", "Requests that are running or queued.", registry=registry).set_function(
            admitted
        )
        Gauge("kogtune_healthy", "0 after a fault, until the engine works.", registry=registry).set_function(is_healthy)
        requests = Counter("kogtune_requests", "Requests for a reply, by outcome.", ["outcome"], registry=registry)
        self._requests = {outcome: requests.labels(outcome) for outcome in get_args(Outcome)}
        self._tokens = {
            kind: Counter(f"kogtune_{kind}_tokens", meaning, registry=registry) for kind, meaning in _TOKENS.items()
        }
        # Kept for existing dashboards. Its sum counts cached tokens twice, as they are prompt tokens too.
        self._tokens_by_kind = Counter(
            "kogtune_tokens", "Deprecated: use kogtune_KIND_tokens_total.", ["kind"], registry=registry
        )
        self._steps = Counter("kogtune_decode_steps", "Decode steps, counted for each reply.", registry=registry)
        self._drafted = Counter("kogtune_drafted_tokens", "Drafts that were checked.", registry=registry)
        self._accepted = Counter("kogtune_accepted_tokens", "Drafts that joined a reply.", registry=registry)
        self._cache_hits = Counter("kogtune_cache_hits", "Requests that reused cached tokens.", registry=registry)
        self._queue = Histogram(
            "kogtune_queue_seconds", "Time in the queue, before prefill.", buckets=_QUEUE_S, registry=registry
        )
        self._first_token = Histogram(
            "kogtune_first_token_seconds",
            "Time to the first token, from the start of prefill.",
            buckets=_FIRST_TOKEN_S,
            registry=registry,
        )
        self._speed = Histogram(
            "kogtune_tokens_per_second", "Decode speed of a reply.", buckets=_TOKENS_PER_S, registry=registry
        )

    def count_request(self, outcome: Outcome) -> None:
        self._requests[outcome].inc()

    def count_reply(self, prompt_tokens: int, reply: Reply) -> None:
        counts = {"prompt": prompt_tokens, "cached": reply.cached_tokens, "reply": len(reply.token_ids)}
        for kind, count in counts.items():
            self._tokens[kind].inc(count)
            self._tokens_by_kind.labels(kind).inc(count)
        self._steps.inc(reply.steps)
        self._drafted.inc(reply.drafted_tokens)
        self._accepted.inc(len(reply.token_ids) - reply.steps)
        self._cache_hits.inc(bool(reply.cached_tokens))
        self._queue.observe(reply.queue_ms / 1e3)
        if reply.first_token_ms:
            self._first_token.observe(reply.first_token_ms / 1e3)
        if reply.tokens_per_s:
            self._speed.observe(reply.tokens_per_s)
