"""Tells the daemon what an engine does: device locks show that it is busy, and usage reports give its speeds."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from kogtune.engine.backends.batch import StepOutput
from kogtune.engine.loader.memory import spare_bytes
from kogtune.engine.loader.target import Target
from kogtune.engine.tuning import usage_reports
from kogtune.engine.tuning.device_locks import LockKind, engine_locks
from kogtune.engine.tuning.selection import Choice
from kogtune.engine.tuning.usage_reports import Sample, UsageReport
from kogtune.probes.identity import conditions

_LEAST_TOKENS = 8  # a shorter reply's speed is mostly noise
_BACKLOG = 256
_RENEWAL_S = usage_reports.LIFETIME_S / 7


def decode_speed(times: Sequence[float]) -> float:
    """Return tokens/s from the first token to the last, given the arrival times of two or more."""
    return (len(times) - 1) / (times[-1] - times[0])


class TokenTimes:
    """Records when each step's tokens arrived from the backend, and how long the host waited for them."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.arrivals: list[float] = []
        self.waits: list[float] = []
        self.is_alone = True  # whether every step had only one sequence
        self.with_drafts: set[int] = set()  # the steps that checked any
        self.accepted = 0  # the accepted drafts; this count is right only if `is_alone`

    def timed(self, steps: Iterable[list[StepOutput]]) -> Iterator[list[StepOutput]]:
        asked = time.perf_counter()
        for outputs in steps:
            self.arrivals.append(time.perf_counter())
            self.waits.append(self.arrivals[-1] - asked)
            self.is_alone &= outputs[0].entry == outputs[-1].entry
            if outputs[0].drafted:
                self.with_drafts.add(len(self.arrivals) - 1)
                self.accepted += len(outputs) - 1
            yield outputs
            asked = time.perf_counter()

    def backend_speed(self, runs_ahead: bool) -> float | None:
        """Return steps/s without the scheduler's work between steps, or None if that can't be separated.

        A tuning times plain steps, so those with drafts are left out, and so is the step after each.
        """
        steps = [step for step in range(1, len(self.arrivals)) if self.with_drafts.isdisjoint((step - 1, step))]
        if len(steps) + 1 < _LEAST_TOKENS:
            return None
        if not runs_ahead:
            return len(steps) / sum(self.waits[step] for step in steps)
        speed = len(steps) / sum(self.arrivals[step] - self.arrivals[step - 1] for step in steps)
        return speed if self.waits[-1] > 0.1 / speed else None  # a host that kept up had to wait for the last token


@dataclass(frozen=True)
class _Timing:
    context_range: str
    sample: Sample
    is_slow: bool


class UsageReporter:
    """Holds an engine's device locks, and collects its speeds for usage reports.

    `busy` and `record` are cheap, and run on the scheduler's thread. `report` writes a file, on the watcher's thread.
    """

    def __init__(self, target: Target, folder: Path) -> None:
        self._target, self._folder = target, folder
        found = (engine_locks(folder, device.uuid) for device in target.placement.distinct_devices)
        self._locks = [locks for locks in found if locks]
        for locks in self._locks:
            locks.register_engine()
        self._model = usage_reports.findable_name(target.source.name)
        self._ranges, self._reported_ranges = {target.key(1).context_range}, set[str]()
        self._timings: deque[_Timing] = deque(maxlen=_BACKLOG)
        self._reported_at = time.monotonic()
        self._was_shared = False

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Hold the devices' busy locks, which makes the daemon stop its job."""
        with ExitStack() as held:
            for locks in self._locks:
                held.enter_context(locks.busy())
            self._was_shared = self._is_shared()
            yield

    def record(self, choice: Choice, context: int, prompt_tokens: int, times: TokenTimes) -> None:
        """Keep a reply's speed for the next usage report, if it decoded alone. Call it inside `busy`.

        Neighbours slow a reply by an amount that depends on their number and contexts, which would look like a drop.
        """
        context_range = self._target.key(context).context_range
        self._ranges |= {context_range}
        if times.is_alone and (speed := times.backend_speed(self._target.backend.runs_ahead)):
            sample = Sample(
                at=time.time(),
                position=prompt_tokens + (len(times.arrivals) + times.accepted) // 2,
                config=asdict(choice.config),
                tokens_per_s=speed,
                cause="another engine's request" if self._was_shared or self._is_shared() else None,
            )
            stored = choice.tuning.reply_tokens_per_s if choice.tuning and not choice.tuning.layers else 0
            self._timings.append(_Timing(context_range, sample, is_slow=speed < usage_reports.SLOW * stored))

    def report(self) -> None:
        """Write a usage report if there is anything new, or if the last one needs renewing."""
        ranges = set(self._ranges)
        is_fresh = time.monotonic() < self._reported_at + _RENEWAL_S
        if self._target.placement.rehearsal or (is_fresh and not self._timings and ranges == self._reported_ranges):
            return
        self._reported_ranges, self._reported_at = ranges, time.monotonic()
        timings = [self._timings.popleft() for _ in range(len(self._timings))]
        cause = self._outside_cause() if any(timing.is_slow for timing in timings) else None
        samples: dict[str, tuple[Sample, ...]] = dict.fromkeys(ranges, ())
        for timing in timings:
            sample = timing.sample.model_copy(update={"cause": timing.sample.cause or cause})
            samples[timing.context_range] = (*samples.get(timing.context_range, ()), sample)
        placement = self._target.placement
        report = UsageReport(
            model=self._model,
            uuids=tuple(device.uuid for device in placement.devices),
            backend=self._target.backend.name,
            dtype=placement.spec.dtype,
            max_context=placement.max_context,
            max_batch=self._target.tuned_batch,
            quantize=self._target.options.quantize,
            revision=self._target.options.revision,
            spare_bytes=spare_bytes(placement, placement.max_context) * placement.crowding,
            samples=samples,
        )
        usage_reports.write(self._folder, report)

    def _is_shared(self) -> bool:
        """Return whether another engine is busy on one of the devices."""
        return any(locks.shows(LockKind.BUSY) for locks in self._locks)

    def _outside_cause(self) -> str | None:
        """Return a reason for slowness that retuning wouldn't fix, if the devices show one."""
        others = max((locks.engine_count() for locks in self._locks), default=0)
        for reading in map(conditions, self._target.placement.distinct_devices):
            if reading.throttled:
                return "throttling"
            if (reading.processes or 0) > others + 1:
                return "another process on the GPU"
        return None
