"""Runs a confirmation on one site. Each timing is saved, so a run that is cut short resumes where it stopped."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from kogtune.db.confirmations import Confirmation, ConfirmationFile
from kogtune.db.records import Parameters, Trial
from kogtune.engine.errors import KogtuneError
from kogtune.tuner import confirm
from kogtune.tuner.pool import Executor, Site

log = logging.getLogger("kogtune")

_ROUNDS_TO_GIVE_UP = 3  # in fewer, a challenger may trail only because of one bad timing


@dataclass(frozen=True)
class RaceResult:
    winner: confirm.Finalist
    timed: list[confirm.Finalist]  # every finalist that ran without a failure
    site: Site
    is_finished: bool  # if not, the time ran out, and the config in use stays unless it failed


class _OutOfTimeError(Exception):
    pass


class Race:
    """Confirms a winner. The confirmation depends only on its timings, so replaying the saved ones resumes it."""

    def __init__(
        self,
        state: Confirmation,
        file: ConfirmationFile,
        has_time: Callable[[], bool],
        record: Callable[[Trial], None],
        progress: Callable[[int, int, None], None],
    ) -> None:
        """`record` is given each failed trial, and `progress` the finished and the total runs."""
        self._state, self._file, self._has_time, self._record, self._progress = state, file, has_time, record, progress

    def __call__(self, executor: Executor, site: Site) -> RaceResult:
        if self._state.devices != (devices := tuple(device.uuid for device in site.devices)):
            self._state = self._state.model_copy(update={"devices": devices, "timings": []})
        self._file.write(self._state)
        log.info("Confirming the winner. Finalists: %d.", len(self._state.finalists))
        self._executor, self._done, self._new_runs, self._failure = executor, 0, 0, "all failed in an earlier run"
        incumbent, is_finished = self._state.finalists[0], True
        try:
            timed = confirm.time_interleaved(self._state.finalists, self._time)
            while timed and not self._passes(winner := confirm.pick_winner(timed, incumbent, self._time)):
                timed.remove(winner)
        except _OutOfTimeError:
            timed = sorted(self._timed_so_far(), key=lambda it: (it.config != incumbent, -it.tokens_per_s))
            while timed and not self._passes(winner := timed[0]):
                timed.remove(winner)
            is_finished = all(
                len(it.speeds) >= _ROUNDS_TO_GIVE_UP and it.tokens_per_s <= winner.tokens_per_s for it in timed[1:]
            )
        if not timed:
            self._file.remove()
            raise KogtuneError(f"no config works; {self._failure}")
        return RaceResult(winner, timed, site, is_finished)

    def _time(self, config: Parameters) -> float | None:
        """Return the next saved timing, or make one. Every run times each finalist once, whatever the budget."""
        finalists, timings = self._state.finalists, self._state.timings
        finalist = finalists.index(dict(config))
        if self._done == len(timings) or timings[self._done][0] != finalist:
            if self._new_runs >= len(finalists) and not self._has_time():
                raise _OutOfTimeError
            timings[self._done :] = [(finalist, self._recorded(self._executor.run(config)).tokens_per_s)]
            self._file.write(self._state)
            self._new_runs += 1
        self._done, first_runs = self._done + 1, confirm.ROUNDS * len(finalists)
        self._progress(
            self._done, max(self._done, first_runs + (self._done > first_runs) * 2 * confirm.RETEST_ROUNDS), None
        )
        return timings[self._done - 1][1]

    def _timed_so_far(self) -> list[confirm.Finalist]:
        finalists, timings = enumerate(self._state.finalists), self._state.timings
        each = ((config, [speed for which, speed in timings if which == place]) for place, config in finalists)
        return [confirm.Finalist(config, list(filter(None, speeds))) for config, speeds in each if all(speeds)]

    def _passes(self, winner: confirm.Finalist) -> bool:
        """Run the winner's check. A failure is saved, as a race condition could pass the check after a resume."""
        if (finalist := self._state.finalists.index(dict(winner.config))) in self._state.rejected:
            return False
        trial = self._executor.check(winner.config)
        if trial.outcome in ("crashed", "hung"):  # this may have come from the host
            trial = self._executor.check(winner.config)
        if self._recorded(trial).outcome != "ok":
            self._state.rejected.append(finalist)
            self._file.write(self._state)
            log.warning("A finalist failed the winner's check as %s: %s.", trial.outcome, trial.detail)
        elif trial.detail:
            log.warning("The winner is only partly checked: %s.", trial.detail)
        return trial.outcome == "ok"

    def _recorded(self, trial: Trial) -> Trial:
        if trial.outcome != "ok":
            self._record(trial)
            self._failure = f"the last trial ended as {trial.outcome}: {trial.detail}"
        return trial
