"""Decides whether a due job may start now, and how many of the model's layers it has memory for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kogtune.daemon.due_jobs import Job
from kogtune.daemon.monitor import DeviceMonitor, Lease, usage_reader
from kogtune.engine.tuning.usage_reports import UsageReport

_PROBE_BYTES = 2 << 30


@dataclass(frozen=True)
class Admission:
    """Permission for a job to start."""

    lease: Lease
    layers: int | None  # None for the whole model


def admit(job: Job, reports: Sequence[UsageReport], folder: Path, quiet_s: float) -> Admission | str:
    """Return an `Admission` if the job may start, or else the reason why it must wait.

    The cheap checks come first, because on a serving host this runs all day.
    """
    monitor = DeviceMonitor(folder, job.devices)
    lease = monitor.lease(processes=2 if job.deployment_state else 1)  # a tuning's trials run in a second one
    if reason := monitor.engine_activity(lease) or monitor.recent_request(quiet_s):
        return reason
    with usage_reader(job.devices) as read:
        usages = read()
    if reason := monitor.interference(usages, own_processes=0):
        return reason
    # Reserve what the engines' requests may allocate, because a preempted job's memory isn't freed at once.
    uuids = {device.uuid for device in job.devices}
    per_engine = max((report.spare_bytes for report in reports if uuids & set(report.uuids)), default=0)
    spare = monitor.engine_count() * per_engine
    free = max(min(usage.free_bytes or 0 for usage in usages) - spare, 0)
    # A probe sizes its buffers by the free memory and may leave only a quarter, which must still cover `spare`.
    needs = job.deployment_state.needed_bytes if job.deployment_state else {None: _PROBE_BYTES + 3 * spare}
    for layers, needed in needs.items():
        if needed <= free:
            return Admission(lease, layers)
    return f"it needs {min(needs.values()) / 2**30:.1f} GiB, and less than that is free for it"
