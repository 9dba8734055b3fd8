"""The tables of a fleet, for `kogtune fleet` and the report."""

from collections import Counter

from kogtune.fleet.overview import Overview
from kogtune.fleet.shared_folder import HostReport
from kogtune.fleet.vetting import printable
from kogtune.report.table import NO_FIGURE, Table, date
from kogtune.report.tunings import speed


def fleet_tables(fleet: Overview) -> list[Table]:
    if not fleet.hosts:
        return [Table("Hosts", notes=["No host has reported; run `kogtune daemon --share FOLDER` on each."])]
    namesakes = Counter(host.host for host in fleet.hosts)
    names = {host.id: host.id if namesakes[host.host] > 1 else host.host for host in fleet.hosts}
    hosts = [(names[it.id], _role(it), it.version, _cards(it), _drivers(it), date(it.written_at)) for it in fleet.hosts]
    models = [
        (
            names[host.id],
            it.model,
            it.setup,
            it.devices,
            it.kernel,
            it.config_source,
            it.state,
            speed(it.tuning) if it.tuning else NO_FIGURE,
        )
        for host in fleet.hosts
        for it in host.models
    ]
    untuned = [names[host.id] for host in fleet.hosts if any(it.config_source != "tuned" for it in host.models)]
    slow = [(names[it.id], it.devices, it.measure, f"{it.share:.0%}") for it in fleet.slow]
    pins = [
        (printable(it.tuning.model_name or NO_FIGURE), it.tuning.key.scope, date(it.written_at)) for it in fleet.pins
    ]
    return [
        Table("Hosts", ("Host", "Daemon", "kogtune", "Cards", "Driver", "Last report"), hosts, labels=6),
        Table(
            "Models",
            ("Host", "Model", "Setup", "Devices", "Kernel", "Config", "Job", "Tokens/s"),
            models,
            [f"Untuned: {', '.join(untuned)}." if untuned else "No host is untuned."],
            labels=7,
        ),
        Table(
            "Cards that are slower than their twins",
            ("Host", "Devices", "In", "Of the twins' median"),
            slow,
            [] if slow else ["None was found."],
            labels=3,
        ),
        *([Table("The fleet's pins", ("Model", "For", "Since"), pins, labels=3)] if pins else []),
    ]


def _role(host: HostReport) -> str:
    if not host.running:
        return "stopped"
    return "searching" if host.claim else "follows" if host.follows else "running"


def _cards(host: HostReport) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(card.name for card in host.cards).items())


def _drivers(host: HostReport) -> str:
    return ", ".join(sorted({card.driver for card in host.cards if card.driver})) or NO_FIGURE
