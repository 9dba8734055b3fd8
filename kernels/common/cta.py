"""Defines `CTA`, the context that every phase receives."""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.interfaces import Exchange, Layouts, Tiles
from kogtune.kernels.common.step_state import Step, Task, first_row, has_row, mtp_passes_in_step, of_row
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.common.sync.cta_index import CTAIndex
from kogtune.kernels.common.sync.words import per_round
from kogtune.kernels.compiler import record
from kogtune.kernels.drafts import ACCEPTED_BITS


@record
class CTA:
    """Everything that a phase needs: the launch's arguments, this CTA's index, and the kernel's three parts."""

    model: tl.tuple
    cache: tl.tuple
    batch: tl.tuple
    peers: tl.tuple
    index: CTAIndex
    tiles: Tiles
    exchange: Exchange
    layouts: Layouts
    stopwatch: Stopwatch
    step: Step
    task: Task
    plan: tl.constexpr
    peer_buffer: tl.constexpr
    config: tl.constexpr  # has `keys_per_thread`, `split_positions`, `stream_positions` and `collective`
    attention: tl.constexpr  # the `AttentionPlan` of the attention phase that it is running, or None

    @triton.jit
    def replacing(self, exchange: "Exchange", stopwatch: Stopwatch, step: Step) -> "CTA":
        return self._with(self.index, exchange, stopwatch, step, self.task)

    @triton.jit
    def afresh(self, tag: tl.tensor) -> "CTA":
        """Return the same CTA in a form that seems to change with the tag, for code that runs once in a step.

        Otherwise the compiler would work out that code's addresses and positions early, and spill them.
        """
        number, live = per_round(self.step.number, tag), per_round(self.step.live, tag)
        step = Step(number, live, per_round(self.step.accepted, tag), self.step.ready, self.step.mtp)
        index = CTAIndex(per_round(self.index.in_lane, tag), per_round(self.index.local_lane, tag), self.plan)
        return self._with(index, self.exchange, self.stopwatch, step, self.task)

    @triton.jit
    def for_task(self, task: Task) -> "CTA":
        """Return this CTA at work on an expert. Only the rows that chose it are live."""
        live = 0
        for row in tl.static_range(tl.constexpr(self.plan.batch_rows)):
            live |= (task.choice(row) != 0).to(tl.int32) << row
        return self._with(self.index, self.exchange, self.stopwatch, self.step.with_live(live), task)

    @triton.jit
    def for_attention(self, attention: tl.constexpr) -> "CTA":
        return self._with(self.index, self.exchange, self.stopwatch, self.step, self.task, attention)

    @triton.jit
    def _with(
        self,
        index: CTAIndex,
        exchange: "Exchange",
        stopwatch: Stopwatch,
        step: Step,
        task: Task,
        attention: tl.constexpr = None,
    ) -> "CTA":
        return CTA(
            self.model,
            self.cache,
            self.batch,
            self.peers,
            index,
            self.tiles,
            exchange,
            self.layouts,
            stopwatch,
            step,
            task,
            self.plan,
            self.peer_buffer,
            self.config,
            attention,
        )

    @triton.jit
    def uniform(self, value: tl.tensor) -> tl.tensor:
        """Mark a reduction's result as the same in every thread, before a branch depends on it."""
        return vendor.uniform(tl.constexpr(self.exchange.routes.shape.machine), value)

    @triton.jit
    def is_live(self, row: tl.tensor) -> tl.tensor:
        if self.plan.batch_rows > 1:
            return has_row(self.step.live, row)
        else:
            return tl.cast(True, tl.int1)

    @triton.jit
    def live_row(self, row: tl.tensor) -> tl.tensor:
        """Return a batch row, or the first live one if it is idle. Reading that twice costs less than a mask."""
        return tl.where(self.is_live(row), row, first_row(self.step.live))

    @triton.jit
    def buffer_row(self, row: tl.tensor, per_choice: tl.constexpr) -> tl.tensor:
        """Return which of a buffer's vectors is a live row's. With `per_choice`, that depends on the task's expert."""
        if per_choice:
            return row * self.plan.dims.experts.top_k + self.task.choice(row) - 1
        else:
            return row

    @triton.jit
    def expert_index(self, matrix: tl.constexpr, index: tl.tensor) -> tl.tensor:
        """Turn an index into a stack's layers into one that also selects the task's expert, if it has experts."""
        return index * matrix.experts + self.task.expert if matrix.routed else index

    @triton.jit
    def position(self, row: tl.tensor) -> tl.tensor:
        """Return a batch row's position in this step, or -1 if it is idle."""
        rows = self.batch.rows
        position = of_row(rows.start, row) + self.step.number * of_row(rows.stride, row)
        if self.plan.batch_rows > 1:
            position += (self.step.accepted >> of_row(rows.accepted_shift, row)).to(tl.int32) & (1 << ACCEPTED_BITS) - 1
        return tl.where(self.is_live(row), position, -1)

    @triton.jit
    def each_position(self) -> tl.tuple:
        positions = ()
        for row in tl.static_range(tl.constexpr(self.plan.batch_rows)):
            positions += (self.position(row),)  # type: ignore[assignment]
        return positions

    @triton.jit
    def is_catching_up(self) -> tl.tensor:
        """Return whether the MTP head's current or next pass is its last in this step, which follows the model's."""
        return self.step.mtp_passes() + 1 == (self.step.number + 1) * mtp_passes_in_step(self.batch.drafts.depth)

    @triton.jit
    def given(self, row: tl.tensor) -> tl.tensor:
        """Return the address of a batch row's given input in this step."""
        return self.batch.given + self.step.number * self.plan.batch_rows + row

    @triton.jit
    def lane(self) -> tl.tensor:
        """Return the number of this CTA's lane among the lanes of all ranks."""
        if self.plan.sharding.ranks > 1:
            return self.peers.first_lane + self.index.local_lane
        else:
            return self.index.local_lane

    @triton.jit
    def is_leader(self) -> tl.tensor:
        """Return whether this is the one CTA, among all lanes, that talks to the host."""
        return (self.index.in_lane == 0) & (self.lane() == 0)
