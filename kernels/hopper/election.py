"""The end of a step: all programs agree on the next token, and on whether to go on."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels.hopper import ptx
from kogtune.kernels.hopper.exchange import TAG_BITS
from kogtune.kernels.hopper.program import Program

HALT = gl.constexpr(1 << 56)  # outranks every candidate


@gluon.constexpr_function
def _voters(programs: int, warps: int) -> int:
    """At least one for each thread: a reduction would ignore threads that hold only a replica."""
    return max(32 * warps, 1 << (programs - 1).bit_length())


@gluon.jit
def elect(program: Program, candidates: gl.tensor, step: gl.tensor, tag: gl.tensor) -> gl.tensor:
    """The highest of all programs' ranked `candidates`, with HALT set if the launch was aborted.

    A vote is 64 bits in four words. Its fences also order this step's KV entries before the next
    step's loads, and any abort before the token that it spoiled.
    """
    programs: gl.constexpr = program.plan.programs
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [gl.num_warps(), 1], [1, 0])
    voter = gl.arange(0, _voters(programs, gl.num_warps()), gl.SliceLayout(1, layout))[:, None]
    word = gl.arange(0, 4, gl.SliceLayout(0, layout))[None, :]
    # Steps alternate between two ballots, as a program with no rows can be a whole vote ahead of another.
    ballot = program.plan.buffers.votes + step % 2 * (4 * programs)
    shift = (16 * word).to(gl.int64)

    mine = gl.max(gl.max(candidates, 1), 0)  # its barrier puts every thread's stores before the fence
    ptx.fence()
    words = ((mine >> shift) & 0xFFFF).to(gl.int32) << TAG_BITS
    program.exchange.publish(ballot + 4 * gl.program_id(0) + word, words, tag, word < 4)
    program.exchange.end_phase()
    heard = program.exchange.receive(ballot + 4 * voter + word, tag, voter < programs)
    ptx.fence()
    votes = gl.sum(((heard >> TAG_BITS) & 0xFFFF).to(gl.int64) << shift, 1)
    # Threads may disagree about the flag. The reduction leaves the program of one mind.
    aborted = gl.load(program.exchange.abort, volatile=True) != 0
    return gl.max(gl.where(aborted, HALT, votes), 0)
