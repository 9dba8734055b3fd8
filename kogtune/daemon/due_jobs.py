"""What the daemon looks after, and which of it is due. Nothing here touches a device or a file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC
from statistics import median
from typing import Literal

from kogtune.daemon.settings import Settings
from kogtune.db.lookup import pins
from kogtune.db.records import CONTEXT_RANGES, Key, Tuning
from kogtune.durations import roughly
from kogtune.engine.tuning.usage_reports import SLOW, Sample, UsageReport
from kogtune.probes.readings import Locator

_TYPICAL_CONTEXTS = {"1k": None, "8k": 4096, "long": 16384}  # None is the one that `tune` takes
_SUSTAINED = 8  # replies
_DROP_COOLDOWN_S = 6 * 3600  # a drop that retuning doesn't cure would otherwise keep the GPU at it

Trigger = Literal["hardware", "untuned", "key", "driver", "age", "drop"]


@dataclass(frozen=True)
class Want:
    """A model, where it runs, and a context to tune it at."""

    model: str
    device: str | None = None
    devices: str | None = None
    backend: str | None = None
    dtype: str | None = None
    max_context: int | None = None
    context: int | None = None
    uuids: tuple[str, ...] = ()  # from an engine, whose numbering of the devices may not be ours


@dataclass(frozen=True)
class Finding:
    """How the store and the host stand for a want."""

    want: Want  # with its backend, devices and context settled
    key: Key
    devices: tuple[Locator, ...]
    driver: str | None
    tuning: Tuning | None  # that an engine would take
    needed_bytes: dict[int | None, int]  # on each device for a job, by its layers; the whole model (None) comes first


@dataclass(frozen=True)
class Survey:
    unprobed: tuple[Locator, ...]
    findings: dict[Want, Finding]
    problems: dict[Want, str]


@dataclass(frozen=True)
class Item:
    """A device to probe, or a finding to keep tuned."""

    subject: str
    devices: tuple[Locator, ...]
    finding: Finding | None
    trigger: Trigger | None  # None if nothing is due
    reason: str


def wants(settings: Settings, reports: Iterable[UsageReport]) -> dict[Want, Sequence[Sample]]:
    """The operator's first, then the engines', each with the speeds that were seen."""
    found: dict[Want, Sequence[Sample]] = {
        Want(**model.model_dump(exclude={"contexts"}), context=context): ()
        for model in settings.models
        for context in (*model.contexts,) or (None,)
    }
    for report in reports:
        run = Want(report.model, backend=report.backend, dtype=report.dtype, uuids=report.uuids)
        for context_range in (name for name in CONTEXT_RANGES if name in report.samples):
            typical = _TYPICAL_CONTEXTS[context_range]
            held = min(typical or int(CONTEXT_RANGES[context_range]), report.max_context)
            want = replace(run, max_context=held, context=typical and held)
            found[want] = (*found.get(want, ()), *report.samples[context_range])
    return found


def due_jobs(survey: Survey, wanted: dict[Want, Sequence[Sample]], settings: Settings, now: float) -> list[Item]:
    """Probes come first. Wants that come to the same key on the same devices are one item."""
    items = [
        Item(probe_subject(device), (device,), None, "hardware", "this hardware and driver have no probe")
        for device in survey.unprobed
    ]
    alike: dict[object, list[Want]] = {}
    for want, finding in survey.findings.items():
        alike.setdefault((finding.key, finding.devices), []).append(want)
    for first, *others in alike.values():
        finding, samples = survey.findings[first], [it for want in (first, *others) for it in wanted.get(want, ())]
        key, place = finding.key, finding.want.devices
        subject = f"tune {first.model} ({key.backend}, {key.dtype}, {key.context_range}) on {place}"
        items.append(Item(subject, finding.devices, finding, *_verdict(finding, samples, settings, now)))
    return items


def probe_subject(device: Locator) -> str:
    return f"probe {device.address}"


def _verdict(finding: Finding, samples: list[Sample], settings: Settings, now: float) -> tuple[Trigger | None, str]:
    tuning, key = finding.tuning, finding.key
    if tuning is None:
        return "untuned", "it has no tuning"
    if pins([tuning], key):
        return None, "pinned"
    if tuning.key.hardware != key.hardware:
        return "hardware", "its tuning is from other hardware"
    if (tuning.key.context_range, tuning.key.dtype) != (key.context_range, key.dtype):
        return "untuned", "its tuning is for another context range or dtype"
    if tuning.key != key:
        return "key", "the kernel, Triton or torch has changed"
    if tuning.driver != finding.driver:
        return "driver", f"the driver has changed from {tuning.driver} to {finding.driver}"
    measured_at = tuning.measured_at.replace(tzinfo=UTC).timestamp()
    if now - measured_at > settings.max_age:
        return "age", f"its tuning is older than {roughly(settings.max_age)}"
    recent = sorted(_comparable(samples, tuning, measured_at), key=lambda sample: sample.at)[-_SUSTAINED:]
    slow = [sample for sample in recent if sample.tokens_per_s < SLOW * tuning.tokens_per_s]
    if len(slow) < _SUSTAINED:
        return None, "up to date"
    seen = median(sample.tokens_per_s for sample in slow)
    drop = f"engines see {seen:,.1f} tokens/s against the stored {tuning.tokens_per_s:,.1f}"
    if causes := sorted({sample.cause for sample in slow if sample.cause}):
        return None, f"{drop}, which {' and '.join(causes)} explains"
    if now - measured_at < _DROP_COOLDOWN_S:
        return None, f"{drop}, but it was tuned less than {roughly(_DROP_COOLDOWN_S)} ago"
    return "drop", drop


def _comparable(samples: list[Sample], tuning: Tuning, since: float) -> Iterator[Sample]:
    """Of the same config on the whole model, at a like context. A longer one is slower with nothing amiss."""
    leeway = max(tuning.context / 4, 128)
    for sample in () if tuning.layers else samples:
        if sample.at > since and sample.config == tuning.config and abs(sample.position - tuning.context) <= leeway:
            yield sample
