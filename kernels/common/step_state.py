"""Holds what changes as a launch runs: the step, its masks of batch rows, and the expert that a CTA is working on."""

import triton
import triton.language as tl

from kogtune.kernels.compiler import record

CHOICE_BITS = tl.constexpr(4)  # that a batch row has in `Task.choices`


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
