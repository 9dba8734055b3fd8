"""`kogtune probe`: measures the host's devices and links."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_store
from kogtune.cli.output import print_json, print_tables

if TYPE_CHECKING:
    from kogtune.db.store import Store


@click.command()
@click.option("--quick", is_flag=True, help="Measure fewer cases, and repeat each fewer times.")
@with_store
def probe(quick: bool, store: "Store", as_json: bool) -> None:
    """Measure this host's GPUs and links, or its CPU.

    The result is stored, and compared with the previous probe.
    """
    from kogtune import probing
    from kogtune.engine.parallel.devices import opening_gpus
    from kogtune.probes.identity import host_devices
    from kogtune.report import changes
    from kogtune.report.device import device_tables
    from kogtune.report.links import link_tables

    store.check_writable()
    with opening_gpus():
        devices = host_devices()
    earlier, earlier_links = probing.history(store, 1), probing.latest_links(store)
    results = []
    for device in devices:
        result = probing.probe(device, store, quick)
        changed = changes.of_device(next(iter(earlier.get(device.uuid, ())), None), result)
        results.append(result.to_json() | {"changes": changed.to_json()})
        if not as_json:
            print_tables(f"{device.name} ({device.address})", [*device_tables(result), changed.table()])
    links = probing.probe_links(devices, store, quick)
    changed = changes.of_links(earlier_links, links)
    if as_json:
        print_json({"devices": results, "links": asdict(links), "link_changes": changed.to_json()})
    else:
        print_tables("Links", [*link_tables(links), changed.table()] if devices[0].is_gpu else link_tables(links))
