"""Provides the inline PTX for what Gluon can't express: fences, scoped loads, and per-thread spin waits."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels.common.sync.spin import await_asm, bounded, constraints, give_up_or_retry, load_group
from kogtune.kernels.compiler import WARPS_APART, WARPS_TOGETHER


@gluon.constexpr_function
def _load_asm(words: int) -> str:
    """Return the PTX of `load_words`. It has `words` operands of each kind: result, address, wanted, fallback."""
    fall_back = "".join(f"mov.b32 ${i}, ${3 * words + i};" for i in range(words))
    loads = "".join(f"setp.ne.u32 p, ${2 * words + i}, 0; @p {load_group(i, words)}" for i in range(0, words, 4))
    return f"{{ .reg .pred p; {fall_back} {loads} }}"


@gluon.constexpr_function
def _arrive_asm(backoff_ns: int) -> str:
    """Return `arrive_and_await_flip`'s PTX. Its operands: an unused result, counter, increment, abort, timeout."""
    return bounded(f"""
        .reg .b32 before; mov.u32 $0, 0;
        mov.u32 bits, %tid.x; setp.ne.u32 p, bits, 0; @p bra done;
        atom.add.release.gpu.global.u32 before, [$1], $2;
        retry: ld.acquire.gpu.global.b32 bits, [$1];
        xor.b32 bits, bits, before; setp.lt.s32 p, bits, 0; @p bra done;
        {give_up_or_retry("$3", "$4", backoff_ns)}
    """)


@gluon.constexpr_function
def _words_per_thread(tensor_type: gl.distributed_type) -> int:
    layout, words = tensor_type.layout, 1
    for axis, size in enumerate(tensor_type.shape):
        threads = layout.threads_per_warp[axis] * layout.warps_per_cta[axis]
        words *= max(layout.size_per_thread[axis], size // threads)
    return words


@gluon.jit
def load_words(addresses: gl.tensor, wanted: gl.tensor, fallback: gl.tensor) -> gl.tensor:
    """Load words, relaxed at GPU scope. A thread's addresses and `wanted` must come in aligned groups of four."""
    words: gl.constexpr = _words_per_thread(addresses.type)
    operands = addresses, wanted.to(gl.int32), fallback
    return gl.inline_asm_elementwise(
        _load_asm(words), constraints("=&r l r r", words), operands, gl.int32, False, words
    )


@gluon.jit
def await_tag(
    addresses: gl.tensor,
    seen: gl.tensor,
    tag: gl.tensor,
    abort: gl.tensor,
    timeout_ms: gl.tensor,
    backoff_ns: gl.constexpr,
    tag_mask: gl.constexpr,
    group: gl.constexpr = 4,
    outside: gl.constexpr = False,
) -> gl.tensor:
    """Reload each group of `seen` until its bits in `tag_mask` equal `tag`, or the launch is aborted."""
    words: gl.constexpr = _words_per_thread(addresses.type)
    operands = addresses, seen, tag, abort.to(gl.int64), timeout_ms
    return gl.inline_asm_elementwise(
        await_asm(words, group, outside, backoff_ns, tag_mask),
        constraints("=&r l r r l r", words),
        operands,
        gl.int32,
        False,
        words,
    )


@gluon.jit
def arrive_and_await_flip(
    counter: gl.tensor, increment: gl.tensor, abort: gl.tensor, timeout_ms: gl.tensor, backoff_ns: gl.constexpr
) -> None:
    """Have thread 0 add to the counter (release), and then wait for its top bit to change (acquire)."""
    operands = counter.to(gl.int64), increment, abort.to(gl.int64), timeout_ms
    gl.inline_asm_elementwise(_arrive_asm(backoff_ns), "=&r,l,r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def fence() -> None:
    """Fence at GPU scope, and across proxies, because the TMA reads KV entries that plain stores wrote."""
    fences: gl.constexpr = "fence.acq_rel.gpu; fence.proxy.async.global; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(fences, "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _mark_asm(apart: bool) -> str:
    return f"mov.u32 $0, 0; {WARPS_APART if apart else WARPS_TOGETHER}"


@gluon.jit
def warps_apart(apart: gl.constexpr) -> None:
    """Begin or end a stretch of mbarrier operations that each warp does by itself. `editing_ptx` acts on the marks."""
    gl.inline_asm_elementwise(_mark_asm(apart), "=r", [], gl.int32, False, 1)


@gluon.jit
def unpack_high_bytes(words: gl.tensor) -> gl.tuple:
    """Return `words >> 8` masked by 0x000F000F and by 0x00F000F0.

    The second is found by a multiply-add, which issues on the FMA pipe, because masks and shifts saturate the ALU pipe.
    """
    steps: gl.constexpr = "prmt.b32 $1, $2, 0, 0x4341; and.b32 $0, $1, 0x000F000F; mad.lo.s32 $1, $0, -1, $1;"
    return gl.inline_asm_elementwise(steps, "=&r,=&r,r", [words], (gl.int32, gl.int32), True, 1)


@gluon.jit
def as_halves(twice: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Replace each pair of equal words with the word's two halves. Shifts would take the register apart for nothing."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], dtype.value, True, 2)


@gluon.constexpr_function
def _fp8_asm(dtype: gl.dtype) -> str:
    """Return `unpack_fp8`'s PTX. No instruction gives bfloat16, so each byte is sign-extended and shifted."""
    if dtype == gl.float16:
        return "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
    return "".join(
        f"prmt.b32 {pair}, $2, 0, {selector}; shl.b32 {pair}, {pair}, 4; and.b32 {pair}, {pair}, 0x87F087F0;"
        for pair, selector in (("$0", "0x9180"), ("$1", "0xB3A2"))
    )


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """Return an integer whose value LLVM can't see, so that it won't unroll a loop that ends there."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [gl.to_tensor(value)], gl.int32, True, 1)


@gluon.jit
def unpack_fp8(words: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """Return each word's e4m3 codes as two pairs of 16-bit values. In bfloat16, they are 2**120 times too small."""
    return gl.inline_asm_elementwise(_fp8_asm(dtype), "=&r,=&r,r", [words], (gl.int32, gl.int32), True, 1)


@gluon.jit
def rounded_product(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """Multiply in fp32, in a form that is never fused with the addition after it."""
    return gl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [left, right], gl.float32, True, 1)


@gluon.jit
def swap_threads(values: gl.tensor, distance: gl.constexpr) -> gl.tensor:
    """Swap fp32 values between the threads of a warp whose indices differ in the one bit of `distance`."""
    shuffle: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;"
    return gl.inline_asm_elementwise(shuffle, "=r,r,r", [values, distance], gl.float32, False, 1)
