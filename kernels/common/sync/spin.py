"""Writes the PTX of bounded waits in which each thread spins on its own words. Both kernels use it on NVIDIA.

A poll written as a loop in Triton needs a reduction across warps on every try.
"""

import triton


@triton.constexpr_function
def give_up_or_retry(abort: str, timeout_ms: str, backoff_ns: int) -> str:
    """Return the PTX that follows a failed try. Every 64th checks the abort flag and the clock; a timeout aborts."""
    return f"""
        {f"nanosleep.u32 {backoff_ns};" if backoff_ns else ""}
        add.u32 tries, tries, 1; and.b32 bits, tries, 63; setp.ne.u32 p, bits, 0; @p bra retry;
        ld.relaxed.gpu.global.b32 bits, [{abort}]; setp.ne.u32 p, bits, 0; @p bra done;
        mov.u64 now, %globaltimer;
        setp.eq.u32 p, tries, 64; @p mad.wide.u32 deadline, {timeout_ms}, 1000000, now;
        setp.lt.u64 p, now, deadline; @p bra retry;
        st.relaxed.gpu.global.b32 [{abort}], 1; bra done;
    """


@triton.constexpr_function
def bounded(body: str) -> str:
    """Wrap a wait in the registers and the `done` label that `give_up_or_retry` uses."""
    return f"""{{
        .reg .pred p; .reg .b32 bits, tries; .reg .b64 now, deadline;
        mov.u32 tries, 0; mov.u64 deadline, 0;
        {body}
        done: bar.warp.sync 0xffffffff;
    }}"""


@triton.constexpr_function
def load_group(first: int, words: int, group: int = 4, scope: str = "gpu") -> str:
    """Return a load of adjacent words into the operands from `first` on. The address is operand `words + first`."""
    vector, results = ".v4" if group == 4 else "", ", ".join(f"${first + word}" for word in range(group))
    return f"ld.relaxed.{scope}.global{vector}.b32 {{{results}}}, [${words + first}];"


@triton.constexpr_function
def constraints(kinds: str, words: int) -> str:
    return ",".join(kind for kind in kinds.split() for _ in range(words))


@triton.constexpr_function
def await_asm(words: int, group: int, outside: bool, backoff_ns: int, tag_mask: int) -> str:
    """Return a wait for a tag. It has `words` operands of each kind: result, address, seen, tag, abort, timeout."""
    tag, abort, timeout_ms = (f"${operand * words}" for operand in (3, 4, 5))
    groups, scope = range(0, words, group), "sys" if outside else "gpu"
    start = "".join(f"mov.b32 ${i}, ${2 * words + i};" for i in range(words))
    check = "".join(
        "mov.b32 wrong, 0;"
        + "".join(f"xor.b32 bits, ${i}, {tag}; or.b32 wrong, wrong, bits;" for i in range(first, first + group))
        + f"and.b32 wrong, wrong, {tag_mask}; setp.ne.u32 stale{first}, wrong, 0; or.pred p, p, stale{first};"
        for first in groups
    )
    reload = "".join(f"@stale{first} {load_group(first, words, group, scope)}" for first in groups)
    return bounded(f"""
        .reg .pred stale<{words}>; .reg .b32 wrong; {start}
        check: setp.ne.u32 p, 0, 0; {check} @!p bra done;
        {give_up_or_retry(abort, timeout_ms, backoff_ns)}
        retry: {reload} bra check;
    """)
