"""An engine as the daemon sees it: marks while it is loaded or busy, and a note of its speeds."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from kogtune.db.records import context_range
from kogtune.engine.loader.memory import spare_bytes
from kogtune.engine.loader.target import Target
from kogtune.engine.runtime.reply import decode_speed
from kogtune.engine.runtime.request import Request
from kogtune.engine.tuning import usage_reports
from kogtune.engine.tuning.device_locks import LockKind, engine_locks
from kogtune.engine.tuning.selection import Choice
from kogtune.engine.tuning.usage_reports import Sample, UsageReport
from kogtune.probes.identity import conditions

_LEAST_TOKENS = 8  # of a reply whose speed means something
_BACKLOG = 256
_RENEWAL_S = usage_reports.LIFETIME_S / 7


@dataclass(frozen=True)
class _Timing:
    context_range: str
    sample: Sample
    is_slow: bool


class UsageReporter:
    """Requests only lock and queue. `report` does what is slow, on another thread."""

    def __init__(self, target: Target, folder: Path) -> None:
        self._target, self._folder = target, folder
        found = (engine_locks(folder, device.uuid) for device in target.placement.distinct_devices)
        self._locks = [locks for locks in found if locks]
        for locks in self._locks:
            locks.register_engine()
        self._model = usage_reports.findable_name(target.source.name)
        self._ranges, self._reported_ranges = {context_range(1)}, set[str]()
        self._timings: deque[_Timing] = deque(maxlen=_BACKLOG)
        self._reported_at = time.monotonic()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """The daemon's job leaves the devices."""
        with ExitStack() as shown:
            for locks in self._locks:
                shown.enter_context(locks.busy())
            yield

    def serving(
        self, tokens: Generator[int, None, None], request: Request, choice: Choice
    ) -> Generator[int, None, None]:
        """The same tokens, timed."""
        self._ranges |= {context_range(request.context)}
        times, waits = [], []
        with self.busy():
            try:
                with closing(tokens):
                    was_shared, asked = self._is_shared(), time.perf_counter()
                    for token in tokens:
                        times.append(time.perf_counter())
                        waits.append(times[-1] - asked)
                        yield token
                        asked = time.perf_counter()
            finally:
                if speed := _own_speed(times, waits, self._target.backend.runs_ahead):
                    cause = "another engine's request" if was_shared or self._is_shared() else None
                    self._queue(request, choice, len(times), speed, cause)

    def report(self) -> None:
        """Leave a note, if there is news."""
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
            spare_bytes=spare_bytes(placement, placement.max_context) * placement.crowding,
            samples=samples,
        )
        usage_reports.write(self._folder, report)

    def _queue(self, request: Request, choice: Choice, tokens: int, speed: float, cause: str | None) -> None:
        position = len(request.prompt) + tokens // 2
        sample = Sample(
            at=time.time(), position=position, config=asdict(choice.config), tokens_per_s=speed, cause=cause
        )
        stored = (choice.tuning and choice.tuning.whole_tokens_per_s) or 0
        self._timings.append(
            _Timing(context_range(request.context), sample, is_slow=speed < usage_reports.SLOW * stored)
        )

    def _is_shared(self) -> bool:
        return any(locks.shows(LockKind.BUSY) for locks in self._locks)

    def _outside_cause(self) -> str | None:
        others = max((locks.engine_count() for locks in self._locks), default=0)
        for reading in map(conditions, self._target.placement.distinct_devices):
            if reading.throttled:
                return "throttling"
            if (reading.processes or 0) > others + 1:
                return "another process on the GPU"
        return None


def _own_speed(times: list[float], waits: list[float], runs_ahead: bool) -> float | None:
    """A reply's speed with its reader's pauses left out, or None if they can't be."""
    if len(times) < _LEAST_TOKENS:
        return None
    if not runs_ahead:
        return (len(times) - 1) / sum(waits[1:])
    speed = decode_speed(times)
    return speed if waits[-1] > 0.1 / speed else None  # a reader that kept up had to wait for the last token
