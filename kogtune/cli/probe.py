from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_store
from kogtune.cli.output import print_fields, print_json, settings

if TYPE_CHECKING:
    from kogtune.db.store import Store
    from kogtune.probes.identity import Device
    from kogtune.probes.results import Measurements


@click.command()
@click.option("--quick", is_flag=True, help="Repeat each measurement fewer times.")
@with_store
def probe(quick: bool, store: "Store", as_json: bool) -> None:
    """Measure this host's GPUs (or its CPU), and store the result."""
    from kogtune import probing
    from kogtune.probes.identity import host_devices
    from kogtune.probes.measure import NO_LINKS

    store.check_writable()
    results = {device: probing.probe(device, store, quick) for device in host_devices()}
    if as_json:
        print_json({"devices": [found.to_json(device) for device, found in results.items()], "links": asdict(NO_LINKS)})
        return
    for device, found in results.items():
        print_fields(_describe(device, found))


def _describe(device: "Device", found: "Measurements") -> dict[str, object]:
    from kogtune.probes.results import Skipped

    fields: dict[str, object] = {
        "Device": f"{device.name} ({device.address})",
        "Hardware": settings(asdict(device.hardware)),
        "Driver": device.driver,
        "Conditions": settings(asdict(found.conditions)) or None,
    }
    if isinstance(bandwidth := found.bandwidth, Skipped):
        fields["Read bandwidth"] = bandwidth.reason
    else:
        unit = "KiB in flight per SM" if device.is_gpu else "threads"
        fields["Read bandwidth"] = f"{bandwidth.read_gb_per_s:,.1f} GB/s"
        fields |= {f"  {setting} {unit}": f"{rate:,.1f} GB/s" for setting, rate in bandwidth.curve}
    if isinstance(found.sync, Skipped):
        fields["Synchronisation"] = found.sync.reason
    else:
        fields["Synchronisation"] = ""
        for (participants, words), costs in groupby(found.sync, lambda cost: (cost.participants, cost.words)):
            label = f"{words:,} words, {participants} programs" if device.is_gpu else f"{participants} threads "
            fields[f"  {label}"] = ", ".join(f"{cost.protocol} {cost.latency_us:.2f} us" for cost in costs)
    if isinstance(launch := found.launch, Skipped):
        fields["Launch"] = launch.reason
    else:
        fields["Launch"] = f"{launch.round_trip_us:.1f} us round trip, {launch.in_graph_us:.2f} us in a graph"
    return fields
