"""Spreads one search over several devices of one kind, and races its finalists on one of them."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Protocol, Self, TypeVar

from kogtune.db.records import Parameters, Trial
from kogtune.engine.errors import KogtuneError
from kogtune.kernels.dimensions import ceil_div
from kogtune.probes.identity import Device

log = logging.getLogger("kogtune")

Result = TypeVar("Result")


class Executor(Protocol):
    """Runs trials in one place, as `LocalExecutor` does. It raises `KogtuneError` if it can run no more."""

    batch_size: int

    def try_batch(self, batch: Sequence[Parameters]) -> Iterator[Trial]: ...

    def run(self, config: Parameters) -> Trial: ...

    def check(self, config: Parameters) -> Trial: ...


@dataclass(frozen=True)
class Site:
    """A place to run trials."""

    name: str  # for warnings
    devices: tuple[Device, ...]  # each rank's
    executor: AbstractContextManager[Executor]


@dataclass(eq=False)
class _Member:
    site: Site
    executor: Executor
    scale: float | None  # turns its speeds into the pool's; None until it has timed the reference config
    configs: deque[Parameters] = field(default_factory=deque)  # those of its batch that have no result yet
    trials: Iterator[Trial] = field(default_factory=lambda: iter(()))
    started: float = 0.0  # when it was asked for its current trial
    is_compiling: bool = False  # whether that trial is the first of its batch
    is_warm: bool = False  # whether it has ended a trial, and so has loaded the model


class Pool:
    """Cards of one kind differ by more than good configs do. So each first times `reference`, to scale its speeds."""

    def __init__(self, sites: Sequence[Site], reference: Parameters) -> None:
        self._sites, self._reference = sites, reference
        self._reference_speed: float | None = None  # on the first member that timed it
        self._members: list[_Member] = []
        self._orphans: deque[Parameters] = deque()  # the configs of lost members
        self.trial_s = 0.0  # the shortest trial so far that waited for no model to load, or 0 if there is none
        self._first_trial_s = 0.0  # the latest wait for a batch's first trial, which includes compiling the batch

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            # The threads are joined last, because only closing its executor ends a thread's wait for a trial.
            self._threads = undo.enter_context(ThreadPoolExecutor(len(self._sites), "kogtune-trials"))
            scale = 1.0 if len(self._sites) == 1 else None
            self._members = [_Member(site, undo.enter_context(site.executor), scale) for site in self._sites]
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._undo.close()

    def search(
        self, ask: Callable[[int], list[Parameters]], count: int, left_s: Callable[[], float]
    ) -> Iterator[Trial]:
        """Yield up to `count` trials as they end. A member asks for more configs as soon as it has run its own.

        After the first trial, none starts unless it is expected to end within `left_s()`.
        """
        running: dict[Future[Trial], _Member] = {}
        has_result = False
        while True:
            for member in [it for it in self._members if it not in running.values()]:
                if has_result and left_s() <= (self.trial_s if member.configs else self._first_trial_s):
                    continue
                member.is_compiling = not member.configs
                if not member.configs:
                    count -= self._deal(member, ask, count)
                if member.configs:
                    member.started = time.monotonic()
                    running[self._threads.submit(next, member.trials)] = member
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                if trial := self._collect(running.pop(future), future):
                    yield trial
                    has_result = True

    def on_one_site(self, race: Callable[[Executor, Site], Result]) -> Result:
        """Call `race` with one site and its executor. If the site is lost, start again on another."""
        while True:
            member = self._members[0]
            try:
                return race(member.executor, member.site)
            except KogtuneError as error:
                self._lose(member, error)

    def _deal(self, member: _Member, ask: Callable[[int], list[Parameters]], left: int) -> int:
        """Give an idle member its next batch, and return how many of the configs are new."""
        if not left and not self._orphans:
            return 0
        # A batch takes as long to compile whatever its size, so the work is cut into few and equal ones.
        dealt = sum(len(it.configs) - (it.scale is None) for it in self._members if it.configs)
        share = ceil_div(left + len(self._orphans) + dealt, len(self._members))
        batch = [self._reference] if member.scale is None else []
        size = min(member.executor.batch_size, len(batch) + share)
        while self._orphans and len(batch) < size:
            batch.append(self._orphans.popleft())
        new = ask(min(size - len(batch), left))
        member.configs = deque(batch := batch + new)
        member.trials = member.executor.try_batch(batch)
        return len(new)

    def _collect(self, member: _Member, future: Future[Trial]) -> Trial | None:
        """Return the member's trial in the pool's speeds, or None if it was the reference or the member is lost."""
        try:
            trial = future.result()
        except KogtuneError as error:
            self._orphans.extend(list(member.configs)[member.scale is None :])
            self._lose(member, error)
            return None
        member.configs.popleft()
        self._note_duration(member, trial)
        speed = trial.tokens_per_s
        if member.scale is not None:
            return replace(trial, tokens_per_s=speed and speed * member.scale)
        self._reference_speed = self._reference_speed or speed
        member.scale = self._reference_speed / speed if speed and self._reference_speed else 1.0
        return None

    def _note_duration(self, member: _Member, trial: Trial) -> None:
        seconds, was_warm = time.monotonic() - member.started, member.is_warm
        member.is_warm = trial.outcome == "ok"  # a failure ends the worker
        if was_warm and member.is_warm:
            self.trial_s = min(self.trial_s or seconds, seconds)
        # A GPU loads the model while its first batch compiles, so that wait is the best guess at the next.
        if member.is_compiling and (was_warm or member.executor.batch_size > 1):
            self._first_trial_s = seconds

    def _lose(self, member: _Member, error: KogtuneError) -> None:
        self._members.remove(member)
        if not self._members:
            raise error
        log.warning("Going on without %s: %s.", member.site.name, error)
