"""Reads a tile of a weight, in the checkpoint's layout, as the tensor cores take it.

They take neighbouring columns in the two halves of a register, so affine codes are decoded in pairs.
"""

import triton
import triton.language as tl

from quiree.targets.cuda.arguments import Weight
from quiree.targets.cuda.device.numbers import converted, load_unless


@triton.jit
def _instruction(text: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(text, "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1)


@triton.jit
def _merged(bits: tl.tensor, mask: tl.constexpr, others: tl.tensor) -> tl.tensor:
    """`bits & mask | others`, in one instruction."""
    return _instruction("lop3.b32 $0, $1, $2, $3, 0xEA;", bits, tl.full((), mask, tl.uint32), others)


@triton.jit
def _fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    text: tl.constexpr = (
        "fma.rn.bf16x2 $0, $1, $2, $3;" if dtype == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
    )
    return _instruction(text, a, b, c)


@triton.jit
def _twice(half: tl.tensor) -> tl.tensor:
    return tl.cast(half, tl.uint32) * 0x10001


@triton.jit
def _units(
    data: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    bits: tl.constexpr,
    codes: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """[rows, depth / codes]: each starts with `codes` consecutive codes. Its other bits are anything."""
    row_words: tl.constexpr = c.k * bits // 32
    whole: tl.constexpr = c.k % c.depth == 0
    units = tl.arange(0, c.depth // codes)[None, :]
    first, inside = data + rows * row_words, start // codes + units < c.k // codes
    if codes * bits == 32:
        return load_unless(first + (start // codes + units), inside, whole)
    else:
        position, first = units * (codes * bits), first + start // 32 * bits
        low = load_unless(first + position // 32, inside, whole)
        high = load_unless(first + (position + codes * bits - 1) // 32, inside, whole)
        return _instruction("shf.r.wrap.b32 $0, $1, $2, $3;", low, high, position.to(tl.uint32))


@triton.jit
def _terms(terms: tl.tensor, rows: tl.tensor, start: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """[rows, groups, 1]: the scales or the offsets."""
    groups = start // c.group_size + tl.arange(0, (c.depth + c.group_size - 1) // c.group_size)
    count: tl.constexpr = c.k // c.group_size
    at, inside = rows * count + groups[None, :], groups[None, :] < count
    if c.paired:
        # Triton fetches ahead only what it can copy in words.
        words = load_unless(terms.to(tl.pointer_type(tl.uint32)) + (at >> 1), inside, c.k % c.depth == 0)
        halves = (words >> ((at & 1) * 16).to(tl.uint32)).to(tl.uint16)
        values = halves.to(terms.dtype.element_ty, bitcast=True)
    else:
        values = load_unless(terms + at, inside, c.k % c.depth == 0)
    return values[:, :, None]


@triton.jit
def _pair_numbers(codes: tl.constexpr) -> tl.tensor:
    return tl.arange(0, codes // 2)[None, None, :].to(tl.uint32)


@triton.jit
def _by_group(pairs: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return pairs.reshape(scale.shape[0], scale.shape[1], pairs.numel // scale.numel)


@triton.jit
def _decoded_in_pairs(
    units: tl.tensor, scale: tl.tensor, offset: tl.tensor, bits: tl.constexpr, codes: tl.constexpr
) -> tl.tensor:
    """A code in the mantissa of 128 (bf16) or 1024 (f16) adds itself to that. Only the last step rounds."""
    dtype: tl.constexpr = scale.dtype
    lift: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    one: tl.constexpr = 0x3F80 if dtype == tl.bfloat16 else 0x3C00
    pair = _pair_numbers(codes)
    if bits == 4:
        byte = _instruction("prmt.b32 $0, $1, $2, $3;", units, _twice(0), pair + 0x4440)
        lifted = _merged(byte * 0x1001, 0x000F000F, _twice(lift))
    else:
        both = units >> pair * (2 * bits)
        lifted = _merged(both << 16 - bits, 2**bits - 1 << 16, _merged(both, 2**bits - 1, _twice(lift)))
    pairs = _fma_pairs(lifted, _twice(one), _twice(lift | 0x8000), dtype)
    pairs = _fma_pairs(
        _by_group(pairs, scale),
        _twice(scale.to(tl.uint16, bitcast=True)),
        _twice(offset.to(tl.uint16, bitcast=True)),
        dtype,
    )
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(dtype, bitcast=True)


@triton.jit
def _decoded_in_f32(
    units: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    bits: tl.constexpr,
    codes: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """For codes that a bf16 can't lift, and scales of another dtype."""
    both = _by_group(units >> _pair_numbers(codes) * (2 * bits), scale)
    even, odd = _scaled_in_f32(both, scale, offset, bits), _scaled_in_f32(both >> bits, scale, offset, bits)
    return tl.join(even.to(dtype), odd.to(dtype))


@triton.jit
def _scaled_in_f32(codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """The mantissa of 2**23 lifts a code. Converting an integer is slower."""
    lifted = _merged(codes, 2**bits - 1, tl.full((), 0x4B000000, tl.uint32)).to(tl.float32, bitcast=True)
    return tl.fma(lifted - 2.0**23, scale.to(tl.float32), offset.to(tl.float32))


@triton.jit
def read_weight(weight: Weight, rows: tl.tensor, start: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """The columns from `start` of `rows`, which is [rows, 1]. From K on they are zero."""
    bits: tl.constexpr = c.bits
    if bits is None:
        columns = start + tl.arange(0, c.depth)[None, :]
        return converted(
            load_unless(weight.data + rows * c.k + columns, columns < c.k, c.k % c.depth == 0),
            c.dtype,
        )
    else:
        codes: tl.constexpr = 16 if bits == 2 else 8 if bits <= 4 else 4
        units = _units(weight.data, rows, start, bits, codes, c)[:, :, None]
        scale, offset = (
            _terms(weight.scales, rows, start, c),
            _terms(weight.offsets, rows, start, c),
        )
        if scale.dtype == c.dtype and c.dtype != tl.float32 and bits <= scale.dtype.fp_mantissa_width:
            values = _decoded_in_pairs(units, scale, offset, bits, codes)
        else:
            values = _decoded_in_f32(units, scale, offset, bits, codes, c.dtype)
        return values.reshape(c.columns, c.depth)
