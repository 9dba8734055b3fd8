"""Defines the three interfaces that each monokernel implements. The model's code uses nothing else of a kernel."""

from typing import Any, Protocol, runtime_checkable

import triton.language as tl

from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.common.sync.routes import Routes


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
