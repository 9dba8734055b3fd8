"""Serves the daemon's status as Prometheus metrics."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from kogtune.daemon.due_jobs import Trigger
from kogtune.daemon.status import State, Status
from kogtune.engine.errors import KogtuneError
from kogtune.version import installed_version


class Metrics(Collector):
    """An HTTP server that calls `status` on each scrape."""

    def __init__(self, port: int, status: Callable[[], Status], host: str = "127.0.0.1") -> None:
        self._status, registry = status, CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise KogtuneError(f"can't serve metrics on port {port} of {host} ({cause}); choose another") from None

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        jobs = CounterMetricFamily("kogtune_jobs", "Jobs that have ended, by result.", labels=["result"])
        items = GaugeMetricFamily(
            "kogtune_items", "Probes and tunings that the daemon manages, by state.", labels=["state"]
        )
        due = GaugeMetricFamily("kogtune_due", "Probes and tunings that are due, by trigger.", labels=["trigger"])
        speeds = GaugeMetricFamily(
            "kogtune_stored_tokens_per_second", "Each tuning's stored speed.", labels=["subject"]
        )
        states, triggers = Counter(it.state for it in status.items), Counter(it.trigger for it in status.items)
        for family, counts in (
            (jobs, status.jobs),
            (items, {state: states[state] for state in get_args(State)}),
            (due, {trigger: triggers[trigger] for trigger in get_args(Trigger)}),
            (speeds, {it.subject: it.tokens_per_s for it in status.items if it.tokens_per_s}),
        ):
            for label, value in counts.items():
                family.add_metric([label], value)
            yield family
        yield InfoMetricFamily("kogtune", "The daemon's version.", {"version": installed_version()})
        tunings = InfoMetricFamily("kogtune_tuning", "What each model runs on, and where its config comes from.")
        for item in status.items:
            if item.setup:
                tunings.add_metric([], {"subject": item.subject, **item.setup})
        yield tunings
