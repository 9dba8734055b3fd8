"""The batching policy: who is admitted, who is prefilled, how long a launch is, and who is preempted.

It keeps the lists of sequences and their pages. It calls no backend and takes no lock.
"""

from bisect import insort
from itertools import chain
from operator import attrgetter

from kogtune.engine.kvcache.manager import Copier, KVCacheManager
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.runtime.jobs import Job, Logits, NewTunings, Task, WarmUp
from kogtune.engine.runtime.sequence import Sequence
from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.paging import MAX_BATCH, PAGE_SIZE, pages_for

MAX_HORIZON = 512  # the most steps in one launch
EVICTING_HORIZON = 128  # a longer launch saves too little to be worth evicting cached pages early
_REPLAY_STEPS = 4  # the running requests wait for a replay, which takes a decode step for `max_batch` tokens

_ARRIVAL = attrgetter("submitted_at")


class Policy:
    """First come, first served. A full pool preempts the youngest sequence, so the oldest always progresses."""

    def __init__(self, placement: Placement) -> None:
        self._max_batch, self._chunk = placement.max_batch, placement.prefill_chunk
        self._layout, self._tables = placement.cache_layout, placement.cache_layout.tables
        windows = placement.cache_layout.table_windows
        self.kv = KVCacheManager(placement.pool_pages, windows, self._chunk, placement.state_slots)
        self.running: list[Sequence] = []  # each has a row and pages; the oldest first
        self.preempted: list[Sequence] = []  # the oldest first
        self.preemptions = 0
        self._was_oldest_passed_over = False

    @property
    def admitted(self) -> list[Sequence]:
        return self.running + self.preempted

    def next_job(self, waiting: list[Job]) -> Job | None:
        """Return the job that may start now, if any. A job that lacks a row or pages holds up those behind it."""
        rows = self._max_batch - len(self.running)
        urgent = [job for job in waiting[:1] if isinstance(job, NewTunings)]
        for job in chain(urgent, self.preempted, waiting):
            if not self.running:
                return job
            if isinstance(job, Task):
                return job if self._can_run_beside_others(job) else None
            if not rows:
                return None
            if not any(other.is_prefilling_for(job) for other in self.running):
                return job if self._has_pages_for(job) else None
            rows -= 1  # it keeps its place, and waits to share that prefix
        return None

    def longest_admissible_prompt(self) -> int:
        """Return a prompt length that is sure to be admitted if nothing waits before it."""
        return self._spare_tokens() if len(self.running) < self._max_batch and not self.preempted else 0

    def admit(self, sequence: Sequence, copier: Copier) -> None:
        """Give a new or preempted sequence a row, and the pages of its cached prefix."""
        if sequence in self.preempted:
            self.preempted.remove(sequence)
        insort(self.running, sequence, key=_ARRIVAL)
        hit = sequence.find_prefix(self.kv, self._chunk)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit.length
        self.kv.attach(sequence.pages, hit, copier)

    def next_chunk(self, spent: int) -> tuple[Sequence, int] | None:
        """Reserve pages for a prefill or replay, and return its sequence and where it ends.

        `spent` is the `cost` of those since the last launch, and all together may cost one chunk. The shortest prompt
        goes first, but the oldest is never passed over twice in a row.
        """
        while pending := [sequence for sequence in self.running if sequence.uncomputed]:
            is_oldests_turn = self._was_oldest_passed_over and not spent
            sequence = pending[0] if is_oldests_turn else min(pending, key=attrgetter("uncomputed"))
            if spent + self.cost(sequence) > self._chunk:
                return None
            end = sequence.chunk_end(_REPLAY_STEPS * self._max_batch if sequence.needs_replay else self._chunk)
            if self.kv.pages_to_grow(sequence.pages, end) <= self.kv.available_pages:
                self.kv.grow(sequence.pages, end)
                if not spent:
                    self._was_oldest_passed_over = sequence is not pending[0]
                return sequence, end
            self._preempt(self.running[-1])
        return None

    def cost(self, sequence: Sequence) -> int:
        """Return the time of its next chunk, in prefilled tokens. Even a short one reads all the weights."""
        if sequence.needs_replay:
            return self._chunk
        return max(sequence.chunk_end(self._chunk) - sequence.pages.computed, self._chunk // MAX_BATCH)

    def next_batch(self, is_job_ready: bool) -> tuple[list[Sequence], int]:
        """Reserve pages for a launch, and return its sequences and its horizon: the most steps that it may take."""
        horizon = 1 if is_job_ready or any(sequence.uncomputed for sequence in self.running) else MAX_HORIZON
        while True:
            batch = [sequence for sequence in self.running if not sequence.uncomputed]
            ends = [(it.pages, it.position + it.steps_within(horizon)) for it in batch]
            room = self.kv.pool.free_pages if horizon > EVICTING_HORIZON else self.kv.available_pages
            if sum(self.kv.pages_to_grow(*end) for end in ends) <= room:
                for end in ends:
                    self.kv.grow(*end)
                return batch, horizon
            if horizon > 1:
                horizon //= 2
            else:
                self._preempt(self.running[-1])

    def scratch_positions(self, tokens: int) -> int:
        """Return the length of an allocation that has enough pages for `CacheLayout.deal` to lay out `tokens`."""
        return ceil_div(sum(self._layout.least_pages(tokens, self._chunk)), self._tables) * PAGE_SIZE

    def remove(self, sequence: Sequence, is_sound: bool = True) -> None:
        """Take back a sequence's row and pages. Unless `is_sound`, nothing more of it is cached."""
        for sequences in (self.running, self.preempted):
            if sequence in sequences:
                sequences.remove(sequence)
        self.kv.free(sequence.pages, is_sound)

    def reset_cache(self) -> None:
        """Forget what every page holds. The running sequences will be computed again."""
        while self.running:
            self._preempt(self.running[-1])
        self.kv.clear()

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        insort(self.preempted, sequence, key=_ARRIVAL)
        self.preemptions += 1

    def _can_run_beside_others(self, task: Task) -> bool:
        if self._max_batch == 1 or isinstance(task, WarmUp):  # it may change the config, or overwrite the pool
            return False
        if not isinstance(task, Logits):
            return True
        return self._tables * pages_for(self.scratch_positions(len(task.token_ids))) <= self.kv.available_pages

    def _has_pages_for(self, sequence: Sequence) -> bool:
        if len(sequence.tokens) <= self._spare_tokens():  # the usual case, which saves a lookup
            return True
        hit = sequence.find_prefix(self.kv, self._chunk)
        return self.kv.pages_to_start(hit, _admitted_length(sequence)) <= self._spare_pages()

    def _spare_tokens(self) -> int:
        """Return a length that fits whatever is cached. It leaves each table a page to copy from and one to grow."""
        return (self._spare_pages() // self._tables - 2) * PAGE_SIZE

    def _spare_pages(self) -> int:
        """Return the available pages that no running sequence is about to need."""
        promised = (self.kv.pages_to_reach(it.pages, _admitted_length(it)) for it in self.running)
        return self.kv.available_pages - sum(promised)


def _admitted_length(sequence: Sequence) -> int:
    """Return the positions that admission counts on. The extra page keeps it from being preempted at once."""
    return sequence.position + sequence.steps_within(PAGE_SIZE)
