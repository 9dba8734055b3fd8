"""Render the report: one HTML page with no script and no external asset."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kogtune import probing
from kogtune.db.records import Dated
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.fleet.overview import Overview, overview
from kogtune.fleet.shared_folder import SharedFolder
from kogtune.outputs import output_path, write_output
from kogtune.probes.results import Bandwidth, Figure, Latency, Links, Locality, Measurements, Skipped
from kogtune.probing import Probe
from kogtune.report import changes, charts, tunings
from kogtune.report.charts import Chart, Series, chart
from kogtune.report.device import SETTINGS, device_tables
from kogtune.report.fleet import fleet_tables
from kogtune.report.links import ends_of, link_tables
from kogtune.report.table import NO_FIGURE, Table, date, size

_PROBES_SHOWN = 10  # for each device


def write_report(store: Store, output: str, share: str | None) -> Path:
    path = output_path(output, store)
    write_output(
        path, render(store, overview(SharedFolder(share)) if share is not None else None).encode(errors="replace")
    )
    return path


def render(store: Store, fleet: Overview | None = None) -> str:
    history, links = probing.history(store, _PROBES_SHOWN), probing.latest_links(store)
    summaries = list(tunings.summaries(store))
    if not history and not summaries and not fleet:
        raise KogtuneError(f"the store {store.path} has nothing to report; run `kogtune probe` first")
    environment = Environment(
        loader=PackageLoader("kogtune.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"date": date, "size": size, "heat_paths": charts.heat_paths}
    return environment.get_template("page.html").render(
        now=datetime.now(UTC),
        plot=charts,
        devices=sorted(map(_device, history.values()), key=lambda section: section["order"]),
        fleet=fleet and fleet_tables(fleet),
        links=links and _links(links),
        tunings=[_tuning(summary) for summary in summaries],
    )


def _device(probes: Sequence[Dated[Probe]]) -> dict[str, Any]:
    latest, found = probes[0], probes[0].record.found
    device = latest.record.device
    changed = changes.of_device(next(iter(probes[1:]), None), latest.record)
    return {
        "order": (not device.is_gpu, len(device.address), device.address),
        "device": device,
        "recorded_at": latest.recorded_at,
        "headlines": _headlines(found),
        "locality": found.locality if isinstance(found.locality, Locality) else None,
        "charts": list(filter(None, (_bandwidth_chart(found), _latency_chart(found), _sync_chart(found)))),
        "tables": [*device_tables(latest.record), changed.table(), _history_table(probes)],
    }


def _headlines(found: Measurements) -> dict[str, str]:
    lines = {}
    if isinstance(found.bandwidth, Bandwidth):
        lines["Read bandwidth"] = f"{found.bandwidth.read_gb_per_s:,.0f} GB/s"
    if isinstance(locality := found.locality, Locality):
        lines["Chiplets"] = locality.summary
        if locality.groups:
            lines["Atomic, near / far"] = f"{locality.near_cycles:,.0f} / {locality.far_cycles:,.0f} cycles"
    if isinstance(found.latency, Latency):
        memory = found.latency.curve[-1]
        lines["Memory latency, idle / streaming"] = f"{memory.idle_ns.median:,.0f} / {memory.loaded_ns.median:,.0f} ns"
    return lines


def _history_table(probes: Sequence[Dated[Probe]]) -> Table:
    lines = [_headlines(dated.record.found) for dated in probes]
    names = list(dict.fromkeys(name for line in lines for name in line))
    rows = [
        (
            date(dated.recorded_at),
            dated.record.device.driver or NO_FIGURE,
            *(line.get(name, NO_FIGURE) for name in names),
        )
        for dated, line in zip(probes, lines, strict=True)
    ]
    return Table("The latest probes", ("Stored", "Driver", *names), rows, labels=2)


def _bandwidth_chart(found: Measurements) -> Chart | None:
    if not isinstance(bandwidth := found.bandwidth, Bandwidth):
        return None
    return chart("Read bandwidth, GB/s", SETTINGS.get(bandwidth.varied, ""), [Series("read", bandwidth.curve)])


def _latency_chart(found: Measurements) -> Chart | None:
    if not isinstance(latency := found.latency, Latency):
        return None
    idle = Series("idle", [(point.working_set_kib, point.idle_ns.median) for point in latency.curve])
    loaded = Series(
        "while memory streams", [(point.working_set_kib, point.loaded_ns.median) for point in latency.curve]
    )
    return chart("Load latency, ns", "Working set", [idle, loaded], log_x=lambda kib: size(kib << 10))


def _sync_chart(found: Measurements) -> Chart | None:
    costs = [cost for cost in (() if isinstance(found.sync, Skipped) else found.sync) if cost.loaded]
    words = min((cost.words for cost in costs), key=lambda words: abs(words - 2048), default=0)
    shown = [cost for cost in costs if (cost.words, cost.placement) == (words, "none")]
    series = [
        Series(name, [(cost.participants, cost.latency_us) for cost in shown if cost.protocol == name])
        for name in dict.fromkeys(cost.protocol for cost in shown)
    ]
    return chart(f"Grid barrier with {words:,} words, while memory streams, µs", "CTAs", series, log_x=str)


def _links(dated: Dated[Links]) -> dict[str, Any]:
    links, every = dated.record, dated.record.every
    figures = {(link.source, link.target): link.copy_engine_gb_per_s for link in every}
    rates = {route: figure.median for route, figure in figures.items() if isinstance(figure, Figure)}
    return {"recorded_at": dated.recorded_at, "ends": ends_of(every), "rates": rates, "tables": link_tables(links)}


def _tuning(summary: tunings.TuningSummary) -> dict[str, Any]:
    tuning = summary.tuning
    timed = [(number, trial.tokens_per_s) for number, trial in enumerate(summary.trials, 1) if trial.tokens_per_s]
    best = zip((number for number, _ in timed), accumulate((speed for _, speed in timed), max), strict=True)
    series = [Series("best so far", list(best)), Series("a trial", timed, joined=False)]
    is_projected = "projection" in tuning.key.lanes
    headlines = {
        "Projected" if is_projected else "Tuned": f"{tuning.tokens_per_s:,.1f} tokens/s",
        "Gain over the default config": tunings.gain(tuning),
        "Origin": summary.origin,
    }
    if summary.trials:
        headlines |= {
            "Trials on this host": str(len(summary.trials)),
            "Failed trials": str(len(summary.trials) - len(timed)),
        }
    return {
        "summary": summary,
        "model": tuning.model_name or "A model with no recorded name",
        "speed": tunings.speed(tuning) + ", projected" * is_projected,
        "gain": tunings.gain(tuning),
        "headlines": headlines,
        "chart": chart("The search, tokens/s", "Trial", series, from_zero=False),
        "tables": [summary.parameter_table(), summary.history_table()],
    }
