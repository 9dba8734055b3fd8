"""Turns packed words into values in registers, in plain Triton. See formats.py for the layout.

Only shifts, masks and ordinary arithmetic are used, so no FP8 hardware is needed. The values are exact in float16,
bfloat16 and float32, and have no scale yet. An INT4 value is its code minus `SYMMETRIC_ZERO`.
"""

import triton
import triton.language as tl

from kogtune.kernels.formats import PANEL_WORDS, SYMMETRIC_ZERO

_PANEL_WORDS = tl.constexpr(PANEL_WORDS)
_ZERO = tl.constexpr(SYMMETRIC_ZERO)
_BOTH_HALVES = tl.constexpr(0x10001)
_SIGNS = tl.constexpr(0x80008000 - (1 << 32))  # as an int32
_FP4_FIELDS = tl.constexpr(0x01C001C0)  # a bfloat16's last two bits of exponent, and its first of mantissa


@triton.jit
def unpack(words: tl.tensor, kind: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Turn `[rows, 16 * panels]` int32 words into `[rows, columns]` values, in column order."""
    rows: tl.constexpr = words.shape[0]
    panels: tl.constexpr = words.shape[1] // _PANEL_WORDS
    runs: tl.constexpr = 2 if kind == "fp8" else 4  # of eight columns, in each thread's 16 bytes
    values = word_values(words, kind, dtype).reshape(rows, panels, 4, runs, 8)
    return values.permute(0, 1, 3, 2, 4).reshape(rows, panels * runs * 32)


@triton.jit
def word_values(words: tl.tensor, kind: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return each word's four or eight values. They are in column order, along two or three new axes of size 2."""
    if kind == "fp8":
        first, third = _fp8_pair(words << 8, dtype)
        second, fourth = _fp8_pair(words, dtype)
        return tl.join(tl.join(first, third), tl.join(second, fourth))
    else:
        return tl.join(_alternate(words, kind, 0, dtype), _alternate(words, kind, 1, dtype))


@triton.jit
def scale_values(scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return stored scales as floats. An e8m0 becomes `dtype` if that has its range, and a float32 if not."""
    if scales.dtype != tl.uint8:
        return scales
    elif dtype == tl.bfloat16:
        return (scales.to(tl.int16) << 7).to(tl.bfloat16, bitcast=True)
    else:
        return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def fp4_pair(codes: tl.tensor, place: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Turn e2m1 codes into 16-bit floats that are `2 ** (exponent bias - 1)` times too small.

    Each half of a word has only a code, at bit `place`. One product copies it to the sign and to the exponent's end.
    """
    pair = (codes * (0x1040 >> place)) & (_SIGNS | _FP4_FIELDS)
    return pair if dtype == tl.bfloat16 else pair + 7 * (pair & _FP4_FIELDS)  # a float16's exponent is 3 bits higher


@triton.jit
def _alternate(words: tl.tensor, kind: tl.constexpr, odd: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return the values of a word's even 4-bit columns, or of its odd ones."""
    value: tl.constexpr = _fp4 if kind == "mxfp4" else _int4
    first = tl.join(value(words, 0, odd, dtype), value(words, 2, odd, dtype))
    return tl.join(first, tl.join(value(words, 1, odd, dtype), value(words, 3, odd, dtype)))


@triton.jit
def _fp4(words: tl.tensor, pair: tl.constexpr, odd: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return the value of column `2 * pair + odd`."""
    half: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.bfloat16
    place: tl.constexpr = pair % 2 * 4
    bits = fp4_pair((words >> pair // 2 * 8) & ((15 << place) * _BOTH_HALVES), place, half) >> 16 * odd
    factor = tl.cast(2.0 ** (half.exponent_bias - 1), tl.float32).to(half)
    return (bits.to(tl.int16).to(half, bitcast=True) * factor).to(dtype)


@triton.jit
def _fp8_pair(words: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the values of the top byte of each half of a word.

    A code's exponent and mantissa go to the same fields of a 16-bit float, so a subnormal stays one. A product with a
    power of two then corrects the exponent's bias.
    """
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    shift: tl.constexpr = half.fp_mantissa_width - 3
    pair = (words & _SIGNS) | ((words >> (8 - shift)) & ((0x7F << shift) * _BOTH_HALVES))
    factor = tl.cast(2.0 ** (half.exponent_bias - 7), tl.float32).to(half)
    low, high = pair.to(tl.int16).to(half, bitcast=True), (pair >> 16).to(tl.int16).to(half, bitcast=True)
    return (low * factor).to(dtype), (high * factor).to(dtype)


@triton.jit
def _int4(words: tl.tensor, pair: tl.constexpr, odd: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return the value of column `2 * pair + odd`.

    The code goes into the mantissa of a power of two, at the place where it counts in ones. That is then subtracted.
    """
    place: tl.constexpr = 4 * pair if dtype == tl.float32 else 0  # a float32's mantissa has room to save the shifts
    exponent: tl.constexpr = dtype.fp_mantissa_width - place
    power: tl.constexpr = (dtype.exponent_bias + exponent) << dtype.fp_mantissa_width
    if dtype == tl.float32:
        bits = ((words >> 16 * odd) & (15 << place)) | power
    else:  # a pair's two columns share these operations
        bits = ((((words >> 4 * pair) & (15 * _BOTH_HALVES)) | (power * _BOTH_HALVES)) >> 16 * odd).to(tl.int16)
    return bits.to(dtype, bitcast=True) - tl.cast(2.0**exponent + _ZERO, tl.float32).to(dtype)


# In Triton 3.6, a kernel's cache key depends on whether another has hashed the functions that they share. Prefill
# shares these, so hash them first, or the portable kernel would miss what another process compiled for it.
for _shared in (unpack, scale_values):
    getattr(_shared, "cache_key", None)  # it has none under TRITON_INTERPRET
