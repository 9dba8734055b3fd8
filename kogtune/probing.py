"""Run probes and keep their results in the store. A stored result that this version can't parse counts as missing."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter, ValidationError

from kogtune.db.records import Dated, StoreError
from kogtune.db.store import Store
from kogtune.engine.worker import Worker
from kogtune.probes.gpu.collective import measure_all_reduce
from kogtune.probes.identity import Device
from kogtune.probes.links import measure_links
from kogtune.probes.measure import measure
from kogtune.probes.results import NOT_RECORDED, AllReduce, Bandwidth, Links, Measurements, Skipped, attempt

log = logging.getLogger("kogtune")

_ALL_REDUCE_TIMEOUT_S = 60

Record = TypeVar("Record")


@dataclass(frozen=True)
class Probe:
    """A device and its measurements. They are stored as one flat JSON object."""

    device: Device
    found: Measurements

    def to_json(self) -> dict[str, Any]:
        return asdict(self.device) | asdict(self.found)

    @classmethod
    def from_json(cls, result: dict[str, Any]) -> Self | None:
        """Parse a stored result, or return None if this version can't."""
        device, found = _read(Device, result), _read(Measurements, result)
        return cls(device, found) if device and found else None


def probe(device: Device, store: Store, quick: bool = False) -> Probe:
    """Measure a device and store the result."""
    log.info("Probing %s (%s).", device.name, device.address)
    result = Probe(device, measure(device, quick))
    store.add_probe(device.hardware.key, device.driver, result.to_json())
    return result


def probe_links(devices: Sequence[Device], store: Store, quick: bool = False) -> Links | Skipped:
    """Measure the links between the GPUs and to the host, and store the result if that succeeds."""
    if not devices[0].is_gpu:
        return Skipped("this host has no GPU")
    log.info("Probing the links.")
    links = attempt(measure_links, devices, quick, partial(all_reduce_in_subprocess, devices, quick))
    if isinstance(links, Links):
        store.add_links(asdict(links))
    return links


def all_reduce_in_subprocess(devices: Sequence[Device], quick: bool) -> AllReduce:
    """Time an all-reduce in a subprocess, since NCCL can hang where peer access is advertised but doesn't work."""
    worker = Worker(_all_reduce_entry)
    try:
        found = worker.call(_ALL_REDUCE_TIMEOUT_S, devices, quick)
    finally:
        worker.close()
    seen = found.latency_us.conditions  # the subprocess counted this process as another user of the GPU
    conditions = replace(seen, processes=seen.processes and max(seen.processes - 1, 1))
    return replace(found, latency_us=replace(found.latency_us, conditions=conditions))


def stored(device: Device, store: Store) -> Measurements | Skipped:
    """Return the latest probe of this device's hardware and driver, or the reason why there is none."""
    try:
        result = store.latest_probe(device.hardware.key, device.driver)
    except StoreError:
        return Skipped("the store can't be read")
    return _read(Measurements, result) or Skipped("this device has no probe; `kogtune probe` makes one")


def usable_probe(device: Device, store: Store) -> Measurements | None:
    """Return the latest probe if it has the figures that a search needs, or else None."""
    found = stored(device, store)
    if isinstance(found, Measurements) and isinstance(found.bandwidth, Bandwidth) and found.exchange != NOT_RECORDED:
        return found
    return None


def stored_or_probed(device: Device, store: Store) -> Measurements:
    """Return the latest usable probe, or else run a quick one."""
    return usable_probe(device, store) or probe(device, store, quick=True).found


def stored_or_probed_links(devices: Sequence[Device], store: Store) -> Links | Skipped:
    """Return the latest links if they cover all of these distinct GPUs, or else run a quick probe of them."""
    if len(devices) == 1:
        return Skipped("one device has no links")
    dated = latest_links(store)
    if dated and {device.uuid for device in devices} <= {port.uuid for port in dated.record.gpus}:
        return dated.record
    return probe_links(devices, store, quick=True)


def history(store: Store, count: int) -> dict[str, list[Dated[Probe]]]:
    """Return up to `count` probes for each device UUID, newest first."""
    by_uuid: dict[str, list[Dated[Probe]]] = {}
    for dated in store.recent_probes(count):
        if result := Probe.from_json(dated.record):
            by_uuid.setdefault(result.device.uuid, []).append(Dated(dated.recorded_at, result))
    return by_uuid


def latest_links(store: Store) -> Dated[Links] | None:
    dated = store.latest_links()
    return Dated(dated.recorded_at, links) if dated and (links := _read(Links, dated.record)) else None


def _all_reduce_entry() -> Callable[[Sequence[Device], bool], AllReduce]:
    # All the GPUs are in this process, so NCCL needs no network, and may take long to look for one.
    os.environ.update({"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none"})
    return measure_all_reduce


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def _read(kind: type[Record], result: object) -> Record | None:
    try:
        record: Record = _adapter(kind).validate_python(result)
    except ValidationError:
        return None
    return record
