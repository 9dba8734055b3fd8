"""Runs the policy's decisions on the backend. Everything here is on the scheduler's thread."""

import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from typing import Any

from torch import Tensor

from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import BatchEntry, StepOutput
from kogtune.engine.errors import ConstraintError
from kogtune.engine.kvcache.manager import Allocation
from kogtune.engine.kvcache.prefix_cache import TokenChain
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.runtime.jobs import JobQueue, Logits, NewTunings, Task, WarmUp
from kogtune.engine.runtime.policy import Policy
from kogtune.engine.runtime.sequence import RunInfo, Sequence, Stretch
from kogtune.engine.sampling.logprobs import token_logprobs
from kogtune.engine.sampling.processor import LogitsProcessor
from kogtune.engine.speculation.speculator import Speculator
from kogtune.engine.tuning.live_config import LiveConfig
from kogtune.engine.tuning.reporter import TokenTimes, UsageReporter


class Runner:
    def __init__(
        self,
        backend: Backend[Any],
        config: LiveConfig,
        reporter: UsageReporter,
        queue: JobQueue,
        speculator: Speculator | None,
    ) -> None:
        self._backend, self._config, self._reporter, self._queue = backend, config, reporter, queue
        self._speculator, self._drafter = speculator, speculator.drafter if speculator else None
        self.policy = Policy(backend.placement)
        self.admissible_tokens = 0  # a new prompt up to this long should pause the launch; any thread may read this
        self._cache_epoch = backend.cache_epoch
        self._busy = ExitStack()

    @property
    def is_idle(self) -> bool:
        return not self.policy.admitted and not len(self._queue)

    def step(self) -> None:
        """Start the jobs that fit, prefill at most a chunk's worth, and decode until something changes."""
        self._queue.clear_news()
        self._drop_aborted(self.policy.admitted)
        self._deliver()
        self._start_jobs(may_run_task=True)
        spent = 0
        while chunk := self.policy.next_chunk(spent):
            spent += self.policy.cost(chunk[0])
            self._prefill(*chunk)
            self._drop_aborted(self.policy.admitted)
            self._deliver()
            self._start_jobs(may_run_task=False)
        batch, horizon = self.policy.next_batch(self._is_job_ready())
        if batch:
            self._decode(batch, horizon)
        self._deliver()

    def release_device(self) -> None:
        self._busy.close()

    def copy_page(self, source: int, target: int) -> None:
        self._backend.copy_page(source, target)
        if self._drafter:
            self._drafter.copy_page(source, target)

    def copy_state(self, source: int, target: int) -> None:
        self._backend.copy_state(source, target)

    def _hold_device(self) -> None:
        """Take the busy lock anew, which also notes whether another engine is on the device."""
        self._busy.close()
        self._busy.enter_context(self._reporter.busy())

    def _deliver(self) -> None:
        if not self.policy.admitted:
            self.release_device()  # first, so that a client whose reply has ended finds the device idle
        self._queue.deliver()

    def _is_job_ready(self) -> bool:
        return self.policy.next_job(self._queue.waiting()) is not None

    def _start_jobs(self, may_run_task: bool) -> None:
        """Admit sequences while they fit. A task ends the round, so that tasks can't starve the running sequences."""
        while job := self.policy.next_job(self._queue.waiting()):
            if isinstance(job, Task):
                if may_run_task and self._queue.start(job):
                    self._run_task(job)
                    self._deliver()
                return
            if job in self.policy.preempted or self._queue.start(job):
                self._admit(job)

    def _admit(self, sequence: Sequence) -> None:
        try:
            if sequence.cached_tokens is None:
                self._hold_device()
                self._apply_config(sequence.request.context)
                sequence.stretch = Stretch(self._config.in_use, len(sequence.tokens), TokenTimes())
                request, vocab = sequence.request, self._backend.placement.spec.dims.vocab
                sequence.processor = LogitsProcessor.if_needed(request.sampler, request.prompt, vocab, request.grammar)
                if self._speculator:
                    sequence.draft_state = self._speculator.new_state(request.prompt)
            self.policy.admit(sequence, self)
        except BaseException as error:
            self._fail(sequence, error)

    def _apply_config(self, context: int) -> None:
        self._config.apply(context)
        self._follow_cache_epoch()
        if self._drafter and self._drafter.configure(context):
            self.policy.reset_cache()

    def _follow_cache_epoch(self) -> None:
        if self._cache_epoch != self._backend.cache_epoch:
            self._cache_epoch = self._backend.cache_epoch
            self.policy.reset_cache()

    def _prefill(self, sequence: Sequence, end: int) -> None:
        run, is_replay = sequence.run_to(end), sequence.needs_replay
        write = self._backend.replay if is_replay else self._backend.prefill
        sequence.start_clock()
        try:
            if sequence.scores_prompt and not is_replay:
                self._score_prompt(sequence, run)
            else:
                write(run)
            if self._drafter:
                self._drafter.prefill(run)
            self.policy.kv.advance(sequence.pages, end)
            self.policy.kv.snapshot_if_at_fork(sequence.pages, self)
        except BaseException as error:
            self._fail(sequence, error)
            if is_replay:  # which is a launch, as in `_decode`
                self.policy.reset_cache()

    def _score_prompt(self, sequence: Sequence, run: TokenRun) -> None:
        """Prefill a chunk, and keep the log-probability of the token after each of its tokens."""
        tokens, start, count = sequence.tokens, run.start, sequence.request.sampler.prompt_logprobs or 0
        for logits in self._backend.prefill_logits(run):
            scored = token_logprobs(logits, tokens[start + 1 : start + 1 + len(logits)], count)
            sequence.prompt_logprobs[start : start + len(scored)] = scored  # after a preemption, some are there already
            start += len(scored)

    def _decode(self, batch: list[Sequence], horizon: int) -> None:
        """Run one launch. No page is allocated until it has ended, so a sequence that leaves may give its own back."""
        entries = [_batch_entry(sequence, horizon) for sequence in batch]
        live, times = dict(enumerate(batch)), TokenTimes()
        self._backend.is_paused = False  # an arrival whose pause this undoes is still in the queue's news
        self._publish_room()
        try:
            with closing(self._run(entries, batch)) as steps:
                for outputs in times.timed(steps):
                    if self._emit(outputs, live, times) or self._queue.has_news():
                        self._react(live, times)
                        if not live:
                            break
        except BaseException as error:
            for sequence in live.values():
                self._fail(sequence, error)
            self.policy.reset_cache()  # a kernel that failed may have written anywhere
        else:
            for sequence in live.values():
                self._leave_launch(sequence, times)
        self.admissible_tokens = 0

    def _run(self, entries: list[BatchEntry], batch: list[Sequence]) -> Generator[list[StepOutput], None, None]:
        if self._speculator:
            return self._speculator.run(entries, [sequence.draft_state for sequence in batch])
        return self._backend.run(entries)

    def _emit(self, outputs: list[StepOutput], live: dict[int, Sequence], times: TokenTimes) -> bool:
        """Pass one step's tokens to their clients, and return whether a sequence has ended. This is the hot path."""
        now, count, previous = times.arrivals[-1], len(live), None
        for entry, token, logprobs, drafted in outputs:
            if (sequence := live.get(entry)) is None:
                continue
            if entry != previous:
                sequence.steps, sequence.drafted, previous = sequence.steps + 1, sequence.drafted + drafted, entry
            elif sequence.is_aborted:  # by a stop string in an earlier token of this step
                continue
            try:
                if sequence.processor and (reason := sequence.processor.error):
                    raise ConstraintError(reason)
                sequence.append(token, logprobs, now)
            except BaseException as error:
                self._fail(live.pop(entry), error)
                self._backend.pause()  # to take its row out of the launch
                continue
            if token in sequence.request.sampler.end_tokens or len(sequence.tokens) == sequence.max_length:
                self._leave_launch(sequence, times)
                self._finish(live.pop(entry))
        return len(live) < count

    def _react(self, live: dict[int, Sequence], times: TokenTimes) -> None:
        """Handle arrivals, aborts and ended sequences during a launch, and pause it if another would be better."""
        self._queue.clear_news()
        aborted = [entry for entry, sequence in live.items() if sequence.is_aborted]
        for entry in aborted:
            self._leave_launch(live[entry], times)
            self._finish(live.pop(entry))
        if live:  # otherwise the launch ends now, and the futures complete after it
            self._drop_aborted(self.policy.preempted)
            if aborted or self._is_job_ready():
                self._backend.pause()
            self._publish_room()
            self._deliver()

    def _publish_room(self) -> None:
        self.admissible_tokens = 0 if len(self._queue) else self.policy.longest_admissible_prompt()

    def _leave_launch(self, sequence: Sequence, times: TokenTimes) -> None:
        """Cache what the launch wrote for a sequence. A step writes its input, so the last token isn't cached."""
        if len(times.arrivals) > len(sequence.stretch.times.arrivals):
            sequence.stretch = Stretch(self._config.in_use, sequence.pages.computed + 1, times)
        self.policy.kv.advance(sequence.pages, sequence.position)
        if sequence.is_aborted:  # the backend may have taken its state past its last token
            self.policy.kv.drop_state(sequence.pages)

    def _drop_aborted(self, sequences: list[Sequence]) -> None:
        for sequence in [it for it in sequences if it.is_aborted]:
            self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        self.policy.remove(sequence)
        choice, tokens_before, times = sequence.stretch
        queue_s = (sequence.started_at or time.perf_counter()) - sequence.submitted_at
        self._queue.finish(sequence, RunInfo(choice.source, sequence.cached_tokens or 0, queue_s * 1e3))
        self._reporter.record(choice, sequence.request.context, tokens_before, times)

    def _fail(self, sequence: Sequence, error: BaseException) -> None:
        self.policy.remove(sequence, is_sound=False)
        self._queue.finish(sequence, error)

    def _run_task(self, task: Task) -> None:
        try:
            self._queue.finish(task, self._call(task))
        except BaseException as error:
            self._queue.finish(task, error)
            if not task.is_aborted:
                self.policy.reset_cache()

    def _call(self, task: Task) -> Tensor | None:
        if not isinstance(task, NewTunings) or self._config.would_change(task.tunings):
            self._hold_device()
        match task:
            case Logits(token_ids):
                return self._logits(token_ids)
            case NewTunings(tunings):
                self._config.update(tunings)
                self._follow_cache_epoch()
            case WarmUp():
                self.policy.reset_cache()
                self._backend.warm_up()
                if self._drafter:
                    self._drafter.warm_up()
        return None

    def _logits(self, token_ids: list[int]) -> Tensor:
        self._apply_config(len(token_ids))
        scratch = Allocation(TokenChain(token_ids, None))
        self.policy.kv.attach(scratch, self.policy.kv.match(scratch.chain, 0, 0), self)
        self.policy.kv.grow(scratch, self.policy.scratch_positions(len(token_ids)))
        try:
            placement = self._backend.placement
            pages = placement.cache_layout.deal(chain(*scratch.tables), len(token_ids), placement.prefill_chunk)
            return self._backend.logits(token_ids, pages=pages, state=scratch.state)
        finally:
            self.policy.kv.free(scratch)


def _batch_entry(sequence: Sequence, horizon: int) -> BatchEntry:
    sequence.start_clock()
    sampler = replace(sequence.request.sampler, max_tokens=sequence.steps_within(horizon))
    tables = [pages.copy() for pages in sequence.pages.tables]  # the originals change if it leaves the launch early
    token, state = sequence.tokens[-1], sequence.pages.state
    return BatchEntry(tables, sequence.position, token, sampler, sequence.processor, state=state)
