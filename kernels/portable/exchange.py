"""Implements `Exchange` for the portable kernel: a CTA leaves each wait together, on every machine.

A tensor with fewer elements than threads is replicated, and a reduction looks at only one replica. Threads with the
other replicas could leave a wait with stale words, so no polled tensor may be that small.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.sync.routes import Routes
from kogtune.kernels.common.sync.spin import await_asm, constraints
from kogtune.kernels.common.sync.words import TAG_MASK, counter_increment
from kogtune.kernels.compiler import record

_TRIES_PER_CHECK = tl.constexpr(32)  # how often a wait checks the clock and the abort flag
MOST_SPIN_WORDS = 16  # that a thread polls at once; each takes three registers
_MOST_SPIN_WORDS = tl.constexpr(MOST_SPIN_WORDS)


@record
class PortableExchange:
    routes: Routes
    abort: tl.tensor  # 0, or 1 + the chiplet of a CTA that timed out
    counter: tl.tensor
    index: tl.tensor  # this CTA's index among those that share the counter
    timeout_ms: tl.tensor
    config: tl.constexpr  # has `programs`, `protocol` and `backoff_ns`
    machine: tl.constexpr
    threads: tl.constexpr

    @triton.jit
    def publish(self, offsets: tl.tensor, words: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> None:
        copies: tl.constexpr = self.routes.shape.copies
        for copy in tl.static_range(copies):
            vendor.publish(self.machine, self.routes.in_copy(copy, offsets), mask, words | tag)

    @triton.jit
    def publish_groups(self, offsets: tl.tensor, words: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> None:
        self.publish(offsets, words, tag, mask)

    @triton.jit
    def end_phase(self) -> None:
        tl.debug_barrier()  # one thread may load the residual that another stored
        if self.config.protocol == "counter":
            # One thread does a scalar atomic, and hands its result to the rest through a barrier.
            increment = counter_increment(self.index, tl.constexpr(self.config.programs))
            before = vendor.release_add(self.machine, self.counter, increment)
            tries, deadline, waiting = 0, tl.cast(0, tl.int64), True
            while waiting:
                waiting = (tl.atomic_add(self.counter, 0, sem="acquire", scope="gpu") ^ before) >= 0
                if waiting:
                    tries, deadline, waiting = self.retry(tries, deadline)

    @triton.jit
    def start_read(self, addresses: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
        if self.config.protocol == "tagged":
            return vendor.poll(self.machine, addresses, mask, tag)
        else:  # the barrier has ordered this load; outside a loop, Triton would repeat a poll in every warp
            return tl.load(addresses, mask, tag, cache_modifier=".cg")

    @triton.jit
    def finish_read(self, addresses: tl.tensor, words: tl.tensor, tag: tl.tensor, tag_mask: tl.constexpr) -> tl.tensor:
        if self.config.protocol == "tagged":
            words = self._await_tag(addresses, words, tag, tag_mask, False)
        return words

    @triton.jit
    def receive(self, offsets: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
        """Read a `grid`. A small one is read several times over, so that every thread has words to poll."""
        repeats: tl.constexpr = max(self.threads // offsets.numel, 1)
        addresses = self.routes.to_poll(offsets[:, :, None, :] + tl.zeros([1, 1, repeats, 1], tl.int32))
        words = self.start_read(addresses, tag, mask[:, :, None, :])
        return tl.max(self.finish_read(addresses, words, tag, TAG_MASK), 2)

    @triton.jit
    def receive_words(
        self, addresses: tl.tensor, tag: tl.tensor, mask: tl.tensor, tag_mask: tl.constexpr, outside: tl.constexpr
    ) -> tl.tensor:
        words = vendor.poll(self.machine, addresses, mask, tag, outside)
        return self._await_tag(addresses, words, tag, tag_mask, outside)

    @triton.jit
    def fence(self) -> None:
        vendor.fence(self.machine)
        tl.debug_barrier()  # after this, any thread may publish

    @triton.jit
    def aborted(self) -> tl.tensor:
        return tl.atomic_add(self.abort, 0, sem="relaxed", scope="gpu") != 0

    @triton.jit
    def host_flag(self, flag: tl.tensor, wanted: tl.tensor) -> tl.tensor:
        is_set = vendor.read_outside(self.machine, flag, wanted) != 0
        return tl.max(tl.where(is_set, tl.arange(1, self.threads + 1), 0)) != 0  # makes all threads agree

    @triton.jit
    def retry(self, tries: tl.tensor, deadline: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
        """Count a failed try. Return the new `tries` and `deadline`, and whether to go on. A timeout aborts."""
        vendor.pause(self.machine, tl.constexpr(self.config.backoff_ns))
        tries += 1
        keep_waiting = True
        if tries % _TRIES_PER_CHECK == 0:
            now = vendor.now_ns(self.machine)
            deadline = tl.where(deadline == 0, now + self.timeout_ms.to(tl.int64) * 1_000_000, deadline)
            abort_code = tl.where(now > deadline, 1 + vendor.chiplet(self.machine), 0)
            keep_waiting = tl.atomic_max(self.abort, abort_code, sem="relaxed", scope="gpu") == 0
        return tries, deadline, keep_waiting

    @triton.jit
    def _await_tag(
        self, addresses: tl.tensor, words: tl.tensor, tag: tl.tensor, tag_mask: tl.constexpr, outside: tl.constexpr
    ) -> tl.tensor:
        tl.static_assert(words.numel >= self.threads)
        if self.machine.is_nvidia:
            words = self._spin(addresses, words, tag, tag_mask, outside)
        else:
            tries, deadline, keep_waiting = 0, tl.cast(0, tl.int64), True
            while keep_waiting & (tl.max((words ^ tag) & tag_mask) != 0):
                tries, deadline, keep_waiting = self.retry(tries, deadline)
                words = vendor.poll(self.machine, addresses, (words & tag_mask) != tag, words, outside)
        return words

    @triton.jit
    def _spin(
        self, addresses: tl.tensor, words: tl.tensor, tag: tl.tensor, tag_mask: tl.constexpr, outside: tl.constexpr
    ) -> tl.tensor:
        together: tl.constexpr = min(words.numel // self.threads, _MOST_SPIN_WORDS)
        code: tl.constexpr = await_asm(together, 1, outside, self.config.backoff_ns, tag_mask)
        kinds: tl.constexpr = constraints("=&r l r r l r", together)
        waiting = True
        while waiting:  # outside a loop, Triton would repeat the wait in every warp that uses a word
            operands = addresses, words, tag, self.abort.to(tl.int64), self.timeout_ms
            words, waiting = tl.inline_asm_elementwise(code, kinds, operands, tl.int32, False, together), False
        tl.debug_barrier()
        return words
