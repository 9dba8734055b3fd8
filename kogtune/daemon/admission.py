"""Whether a job may start now, and on how many layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kogtune.daemon.due_jobs import Item
from kogtune.daemon.watch import Lease, Watch, usage_reader
from kogtune.engine.tuning.usage_reports import UsageReport

_PROBE_BYTES = 2 << 30


@dataclass(frozen=True)
class Admission:
    lease: Lease
    layers: int | None  # None for all


def admit(item: Item, reports: Sequence[UsageReport], folder: Path, quiet_s: float) -> Admission | str:
    """Or why it must wait. The cheap questions come first, as a serving host asks them all day."""
    watch = Watch(folder, item.devices)
    lease = watch.lease(processes=2 if item.finding else 1)  # a search has one more for its trials
    if reason := watch.engine_at_work(lease) or watch.engine_unsettled(quiet_s):
        return reason
    with usage_reader(item.devices) as read:
        usages = read()
    if reason := watch.stranger(usages, own_processes=0):
        return reason
    # A killed job's memory takes a moment to come free, so a request must find its own without it.
    uuids = {device.uuid for device in item.devices}
    spare = watch.engines() * max((report.spare_bytes for report in reports if uuids & set(report.uuids)), default=0)
    free = max(min(usage.free_bytes or 0 for usage in usages) - spare, 0)
    # A probe sizes its buffers by what is free, and may leave only a quarter.
    needs = item.finding.needed_bytes if item.finding else {None: _PROBE_BYTES + 3 * spare}
    for layers, needed in needs.items():
        if needed <= free:
            return Admission(lease, layers)
    return f"it needs {min(needs.values()) / 2**30:.1f} GiB, and less can be spared"
