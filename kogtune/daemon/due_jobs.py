"""Works out which models the daemon manages and which jobs are due. Nothing here touches a device or a file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC
from statistics import median
from typing import Literal

from kogtune.daemon.settings import Settings
from kogtune.db.lookup import Source, pins
from kogtune.db.records import ANY_CONTEXT, CONTEXT_RANGES, Dated, Key, Tuning
from kogtune.durations import roughly
from kogtune.engine.tuning.usage_reports import SLOW, Sample, UsageReport
from kogtune.fleet.shared_folder import Card
from kogtune.probes.readings import Locator

# The context to tune each range at. None means the default of `kogtune tune`, which is within the shortest range.
_TYPICAL_CONTEXTS = {"1k": None, "8k": 4096, "long": 16384, ANY_CONTEXT: None}
_DROP_REPLIES = 8  # this many slow replies in a row count as a drop in speed
_DROP_COOLDOWN_S = 6 * 3600  # without this, a drop that a retune can't fix would cause endless retunes

Trigger = Literal["hardware", "untuned", "key", "driver", "age", "drop", "shared"]


@dataclass(frozen=True)
class Deployment:
    """A model to keep tuned: its name, where and how it runs, and the context to tune it at."""

    model: str
    device: str | None = None
    devices: str | None = None
    backend: str | None = None
    dtype: str | None = None
    max_context: int | None = None
    context: int | None = None
    uuids: tuple[str, ...] = ()  # set for an engine's model, as the engine may number the devices differently
    max_batch: int = 1
    quantize: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class DeploymentState:
    """What a survey found for one deployment: its key, its current tuning and the memory that a retune needs."""

    deployment: Deployment  # with its backend, devices and context resolved
    key: Key
    devices: tuple[Locator, ...]
    driver: str | None
    tuning: Tuning | None  # the one that an engine would use
    needed_bytes: dict[int | None, int]  # per device, by number of layers, largest first; None is the whole model
    card: str = ""  # the name of its devices
    config_source: Source = "default"
    history: tuple[Dated[Tuning], ...] = ()  # the stored tunings of its key in any kernel version, newest first
    is_confirming: bool = False  # whether a run has left its confirmation unfinished


@dataclass(frozen=True)
class Survey:
    """A snapshot of the host and the store: the devices with no probe, and each deployment's state or error."""

    unprobed: tuple[Locator, ...]
    states: dict[Deployment, DeploymentState]
    problems: dict[Deployment, str]
    cards: tuple[Card, ...] = ()


@dataclass(frozen=True)
class Job:
    """A probe of a device, or a tuning of a deployment. It is due if it has a trigger."""

    subject: str  # the job's name in the log, the status and the metrics
    devices: tuple[Locator, ...]
    deployment_state: DeploymentState | None  # None for a probe
    trigger: Trigger | None  # None if the job isn't due
    reason: str
    offer: Tuning | None = None  # another host's tuning, which the job checks in place of a search

    @property
    def searched_key(self) -> Key | None:
        """The key that this job would search for, if it is a search."""
        return self.deployment_state.key if self.deployment_state and not self.offer else None


def deployments(settings: Settings, reports: Iterable[UsageReport]) -> dict[Deployment, Sequence[Sample]]:
    """Return the deployments to manage, each with the speeds that engines reported for it.

    Those in the settings come first, then one for each context range in each engine's usage report.
    """
    found: dict[Deployment, Sequence[Sample]] = {
        Deployment(**model.model_dump(exclude={"contexts"}), context=context): ()
        for model in settings.models
        for context in (*model.contexts,) or (None,)
    }
    for report in reports:
        base = Deployment(
            report.model,
            backend=report.backend,
            dtype=report.dtype,
            uuids=report.uuids,
            max_batch=report.max_batch,
            quantize=report.quantize,
            revision=report.revision,
        )
        for context_range in (name for name in _TYPICAL_CONTEXTS if name in report.samples):
            typical = _TYPICAL_CONTEXTS[context_range]
            max_context = min(typical or int(CONTEXT_RANGES["1k"]), report.max_context)
            deployment = replace(base, max_context=max_context, context=typical and max_context)
            found[deployment] = (*found.get(deployment, ()), *report.samples[context_range])
    return found


def plan_jobs(survey: Survey, speeds: dict[Deployment, Sequence[Sample]], settings: Settings, now: float) -> list[Job]:
    """Return every job, due or not, probes first. Deployments with the same key and devices share one job."""
    jobs = [
        Job(probe_subject(device), (device,), None, "hardware", "this hardware and driver have no probe")
        for device in survey.unprobed
    ]
    groups: dict[object, list[Deployment]] = {}
    for deployment, state in survey.states.items():
        groups.setdefault((state.key, state.devices), []).append(deployment)
    for first, *others in groups.values():
        state = survey.states[first]
        samples = [sample for deployment in (first, *others) for sample in speeds.get(deployment, ())]
        subject = f"tune {first.model} ({describe_setup(state.key)}) on {state.deployment.devices}"
        jobs.append(Job(subject, state.devices, state, *_retune_trigger(state, samples, settings, now)))
    return jobs


def describe_setup(key: Key) -> str:
    scope = f"batch of {key.max_batch}" if key.is_batched else key.context_range
    return ", ".join(filter(None, (key.backend, key.dtype, key.quantization, scope)))


def probe_subject(device: Locator) -> str:
    return f"probe {device.address}"


def _retune_trigger(
    state: DeploymentState, samples: list[Sample], settings: Settings, now: float
) -> tuple[Trigger | None, str]:
    """Return the trigger that makes a retune due, or None if none does, and the reason in words."""
    tuning, key = state.tuning, state.key
    if tuning is None:
        return "untuned", "it has no tuning"
    if pins([tuning], key):
        return None, "pinned"
    if tuning.key.hardware != key.hardware:
        return "hardware", "its tuning is from other hardware"
    if (tuning.key.context_range, tuning.key.dtype) != (key.context_range, key.dtype):
        return "untuned", "its tuning is for another context range or dtype"
    if tuning.key.max_batch != key.max_batch:
        return "untuned", "its tuning is for another batch size"
    if tuning.key != key:
        return "key", "the kernel, Triton or torch has changed"
    if tuning.driver != state.driver:
        return "driver", f"the driver has changed from {tuning.driver} to {state.driver}"
    if state.is_confirming:
        return "untuned", "its last confirmation is unfinished"
    measured_at = tuning.measured_at.replace(tzinfo=UTC).timestamp()
    if now - measured_at > settings.max_age:
        return "age", f"its tuning is older than {roughly(settings.max_age)}"
    recent = sorted(_comparable(samples, tuning, measured_at), key=lambda sample: sample.at)[-_DROP_REPLIES:]
    # Engines report only replies that ran alone, and those are at least as fast as one in a full batch.
    slow = [sample for sample in recent if sample.tokens_per_s < SLOW * tuning.reply_tokens_per_s]
    if len(slow) < _DROP_REPLIES:
        return None, "up to date"
    seen = median(sample.tokens_per_s for sample in slow)
    drop = f"engines see {seen:,.1f} tokens/s against the stored {tuning.reply_tokens_per_s:,.1f}"
    drop += " for each sequence" * key.is_batched
    if causes := sorted({sample.cause for sample in slow if sample.cause}):
        return None, f"{drop}, which {' and '.join(causes)} explains"
    if now - measured_at < _DROP_COOLDOWN_S:
        return None, f"{drop}, but it was tuned less than {roughly(_DROP_COOLDOWN_S)} ago"
    return "drop", drop


def _comparable(samples: list[Sample], tuning: Tuning, since: float) -> Iterator[Sample]:
    """Yield the samples since `since` that ran the tuning's config near its context, as longer contexts are slower.

    A tuning that was timed on fewer layers has no comparable samples.
    """
    leeway = max(tuning.context / 4, 128)
    for sample in () if tuning.layers else samples:
        if sample.at > since and sample.config == tuning.config and abs(sample.position - tuning.context) <= leeway:
            yield sample
