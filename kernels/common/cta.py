"""Defines `CTA`, the context that every phase receives, and the three interfaces that each kernel implements."""

from typing import Any, Protocol, runtime_checkable

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.common.sync.cta_index import CTAIndex
from kogtune.kernels.common.sync.routes import Routes
from kogtune.kernels.common.sync.words import per_round
from kogtune.kernels.compiler import record
from kogtune.kernels.drafts import ACCEPTED_BITS

CHOICE_BITS = tl.constexpr(4)  # that a batch row has in `Task.choices`


@runtime_checkable
class Tiles(Protocol):
    """Moves weights from memory and multiplies them.

    `weights` is a `Stored`. Quantised ones are unpacked here, and scaled unless the scale is a whole row's.
    `state` is whatever the kernel carries from one call to the next, such as a cursor or prefetched tiles.
    A ring also has `take_state`, `take_tiles` and `accumulate_taken`, which are called only if its plan asks for them.
    """

    def start_step(self, cta: Any) -> None:
        """Take note of the rows and positions of the step that is about to run."""

    def start_experts(self, places: tl.tensor) -> None:
        """Take note of the experts that a layer's router chose, given as `Routing.places`."""

    def begin(self, group: Any, weights: Any) -> Any:
        """Return the state in which a tile group starts. This is called before the wait for the group's inputs."""

    def accumulate(
        self,
        state: Any,
        group: Any,
        weights: Any,
        start: tl.tensor,
        inputs: tl.tensor,
        sums: tl.tensor,
        stopwatch: Stopwatch,
    ) -> tuple[tl.tensor, Any]:
        """Multiply `inputs` by each row block's chunk at column `start`, and return the new `sums` and state."""

    def zero_products(self, group: Any) -> tl.tensor:
        """Return `[warps, tile rows, batch rows]` zeros, to hold each warp's part of one row block's GEMM."""

    def multiply(
        self,
        state: Any,
        group: Any,
        weights: Any,
        start: tl.tensor,
        inputs: tl.tensor,
        sums: tl.tuple,
        stopwatch: Stopwatch,
    ) -> tuple[tl.tuple, Any]:
        """Like `accumulate`, for a chunk of a batch's inputs. `sums` has a `zero_products` for each row block."""

    def begin_share(self, cta: Any, share: Any) -> Any:
        """Return the state in which a share starts. This is called before the wait for its queries."""

    def attend(self, cta: Any, share: Any, state: Any, queries: tl.tuple, row_queries: tl.constexpr) -> tl.tuple:
        """Return a `Softmax` over a share's tiles for each set of `[queries, 1, key width]`, laid out as they are.

        Counting through the sets, each of the share's rows has `row_queries` of them.
        """


@runtime_checkable
class Exchange(Protocol):
    """Passes tagged words between CTAs. Offsets are into the workspace, and are read in aligned groups of four."""

    routes: Routes
    config: tl.constexpr  # has `protocol`

    def publish(self, offsets: tl.tensor, words: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> None:
        """Tag the words and write them where other CTAs will read them."""

    def publish_groups(self, offsets: tl.tensor, words: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> None:
        """Like `publish`, for a `grid` whose last axis has aligned groups of four adjacent words."""

    def end_phase(self) -> None:
        """Mark the end of a phase. Every CTA must call this between publishing and reading."""

    def start_read(self, addresses: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
        """Issue the loads from addresses that `routes.to_poll` gave, and return what they saw.

        Words outside `mask` read as zeros that have already arrived.
        """

    def finish_read(self, addresses: tl.tensor, seen: tl.tensor, tag: tl.tensor, tag_mask: tl.constexpr) -> tl.tensor:
        """Return the words once all have `tag`. After an abort this soon returns, with whatever was there."""

    def receive(self, offsets: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
        """Call `start_read` and then `finish_read`, for words with a whole tag."""

    def receive_words(
        self, addresses: tl.tensor, tag: tl.tensor, mask: tl.tensor, tag_mask: tl.constexpr, outside: tl.constexpr
    ) -> tl.tensor:
        """Poll scattered words, under either protocol. `outside` means that other GPUs write them."""

    def fence(self) -> None:
        """Order this CTA's plain loads and stores with its tagged words. Call it after a barrier or a reduction."""

    def aborted(self) -> tl.tensor:
        """Return whether any wait has timed out. Threads may disagree until a reduction over all of them."""

    def host_flag(self, flag: tl.tensor, wanted: tl.tensor) -> tl.tensor:
        """Return whether a word of host memory is set. Threads may disagree until a reduction over all of them."""


@runtime_checkable
class Layouts(Protocol):
    """Makes index tensors. Gluon must be told which thread holds each element, whereas Triton can't be told."""

    threads: tl.constexpr
    warp_size: tl.constexpr

    def columns(self, width: tl.constexpr) -> tl.tensor:
        """Return `[width]` indices."""

    def input_columns(self, matrix: tl.constexpr) -> tl.tensor:
        """Return the indices of a chunk of a GEMV's inputs, in the order in which `Tiles.accumulate` takes them."""

    def begin_sum(self, columns: tl.tensor) -> Any:
        """Start summing a tensor that is laid out like `columns`."""

    def end_sum(self, begun: Any) -> tl.tensor:
        """Return the sum. Multiply a tile between the two calls, so that the sum needs no barrier of its own."""

    def batch_columns(self, matrix: tl.constexpr, values: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
        """Return the `[batch rows, 1]` and `[1, n]` indices of a chunk of a GEMM's inputs, `values` to an element."""

    def as_inputs(self, words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        """View `batch_columns` of words, in runs of four, as twice as many 16-bit values in runs of eight."""

    def results(self, rows: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
        """Return the `[rows, 1]` and `[1, RESULT_COLUMNS]` indices of a tile group's results."""

    def for_each_column(self, values: tl.tensor) -> tl.tensor:
        """Turn a `[batch rows, 1]` tensor into a `[1, RESULT_COLUMNS]` one that has each column's batch row's value."""

    def sum_warps(self, products: tl.tensor) -> tl.tensor:
        """Add up the warps' `[warps, rows, RESULT_COLUMNS]` products, and return them in the results' layout."""

    def from_neighbour(self, results: tl.tensor) -> tl.tensor:
        """Return results in which each even row block holds the value of the odd one after it."""

    def lanes(self, count: tl.constexpr) -> tl.tensor:
        """Return `[count, 1, 1]` indices: a lane axis in front of the results' two axes."""

    def for_each_lane(self, results: tl.tensor) -> tl.tensor:
        """Return the results in a layout that broadcasts along the lane axis."""

    def sum_lanes(self, values: tl.tensor) -> tl.tensor:
        """Sum over the lane axis, and return the sums in the results' layout."""

    def grid(
        self, rows: tl.constexpr, layers: tl.constexpr, width: tl.constexpr, run: tl.constexpr
    ) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
        """Return the indices of three axes, ready to broadcast.

        One thread holds `run` adjacent columns of the last axis, for every index of the middle axis.
        """

    def regrid(self, values: tl.tensor, width: tl.constexpr, run: tl.constexpr) -> tl.tensor:
        """Return the same values in the layout that `grid` gives for this `width` and `run`."""

    def rows_in_warps(self, values: tl.tensor) -> tl.tensor:
        """Return a `grid` in which no row is spread over several warps."""

    def layer_of(self, values: tl.tensor, layer: tl.constexpr) -> tl.tensor:
        """Return one index of a `grid`'s middle axis, as `[rows, 1, width]`."""

    def by_warp(self, values: tl.tensor, width: tl.constexpr, run: tl.constexpr) -> tl.tensor:
        """View a `grid` of `[rows, 1, n]` values, in which each thread has one row, as `[warps, a warp's rows, n]`."""

    def share_rows(self, values: tl.tensor) -> Any:
        """Put a `grid` of `[rows, 1, width]` values where every thread can read any of its rows."""

    def shared_row(self, shared: Any, row: tl.constexpr, indices: tl.tensor) -> tl.tensor:
        """Return one of those rows, shaped and laid out like `indices`, which must count through it in order."""

    def head_columns(self, width: tl.constexpr) -> tl.tensor:
        """Return the `[1, 1, n]` indices of `every_row`'s columns. There may be more than `width`."""

    def every_row(self, shared: Any, rows: tl.constexpr, width: tl.constexpr) -> tl.tensor:
        """Return all the shared rows along the middle axis, so that a thread has each of them for its columns."""


@triton.jit
def of_row(values: tl.tuple, row: tl.tensor) -> tl.tensor:
    """Return the entry of a tuple for a batch row, or for each of a tensor of rows."""
    value = values[0]
    for index in tl.static_range(1, len(values)):
        value = tl.where(row == index, values[index], value)
    return value


@triton.jit
def has_row(mask: tl.tensor, row: tl.tensor) -> tl.tensor:
    return (mask >> row) & 1 != 0


@triton.jit
def first_row(mask: tl.tensor) -> tl.tensor:
    """Return the first row of a mask that has any."""
    return ((mask & -mask).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # the lowest bit's exponent


@triton.jit
def rows_after(mask: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Return how many rows of a mask follow `row` without a gap."""
    return first_row(~(mask >> row + 1))


@record
class MtpProgress:
    guessed: tl.tensor  # a mask of the step's rows whose drafts come from the MTP head
    passes: tl.tensor  # how many the launch has finished


@record
class Step:
    number: tl.tensor  # counted from the launch's start
    live: tl.tensor  # a mask of the batch rows that take this step
    accepted: tl.tensor  # the drafts accepted so far, packed in 64 bits, as a position for each row would spill
    ready: tl.tensor  # a mask of the rows that could take it; see sync/words.py for when an idle row may wake
    mtp: tl.tuple  # an `MtpProgress`, or nothing. Triton drops the step loop's hint if the loop carries an idle value.

    @triton.jit
    def with_live(self, live: tl.tensor) -> "Step":
        return Step(self.number, live, self.accepted, self.ready, self.mtp)

    @triton.jit
    def with_mtp(self, guessed: tl.tensor, passes: tl.tensor) -> "Step":
        return Step(self.number, self.live, self.accepted, self.ready, (MtpProgress(guessed, passes),))

    @triton.jit
    def guessed(self) -> tl.tensor:
        return self.mtp[0].guessed

    @triton.jit
    def mtp_passes(self) -> tl.tensor:
        return self.mtp[0].passes


@triton.jit
def first_step(batch: tl.tuple, plan: tl.constexpr) -> Step:
    zero = tl.cast(0, tl.int32)
    step = Step(zero, batch.live, tl.cast(0, tl.int64), tl.cast(-1, tl.int32), ())
    return step.with_mtp(zero, zero) if plan.dims.mtp else step


@triton.jit
def mtp_passes_in_step(depth: tl.tensor) -> tl.tensor:
    """Return how many passes the MTP head makes in each step. With no drafts, one still keeps its cache whole."""
    return tl.maximum(depth, 1)


@record
class Task:
    """The expert whose matrix a CTA is multiplying. Only a routed matrix has one."""

    expert: tl.tensor
    choices: tl.tensor  # for each batch row, 1 if the expert is its best, 2 if its second best, and so on; or else 0

    @triton.jit
    def choice(self, row: tl.tensor) -> tl.tensor:
        return (self.choices >> CHOICE_BITS * row) & (1 << CHOICE_BITS) - 1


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
