"""Inputs whose right answers are known without running a reference, as data for any way of running ops.

To run one, compile `example.function` for `example.arguments` and give the result to `example.verify`.
With `raises`, a call that sees the index values must raise an error that has those phrases. If the
example also has an answer, that is the result when the indices are computed on the device.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np

from quiree import AffineWeight, QuantizedKV, ops
from quiree.ops.kv_quantization import reference_decode, reference_quantize
from quiree.runtime import trees
from quiree.runtime.compare import Answer, AnyOf, compare
from quiree.runtime.dtypes import BF16, F16, F32, FP8, I8, I32, U8, U32

NAN, INF, FAR, LOWEST, HIGHEST = np.nan, np.inf, 1_000_000, -(2**31), 2**31 - 1

# For `jax.jit`. XLA still rewrites the graph, but spends a third of the time on machine code.
QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


@dataclass(frozen=True)
class SpecExample:
    id: str
    op: str
    arrays: tuple
    options: dict = field(default_factory=dict)
    # One answer for each array of the result, or a function that asserts on those arrays, or both.
    expected: tuple[Answer, ...] = ()
    check: Callable[..., None] | None = None
    raises: tuple[str, ...] = ()
    # A second op, which takes the results of the first and the same options.
    then: str | None = None
    # How many of the last arrays are constants of the program instead of its arguments.
    constants: int = 0

    @property
    def has_answer(self):
        return bool(self.expected or self.check)

    @property
    def arguments(self):
        return self.arrays[: len(self.arrays) - self.constants]

    def function(self, *arguments):
        result = getattr(ops, self.op)(*arguments, *self.arrays[len(arguments) :], **self.options)
        return getattr(ops, self.then)(*result, **self.options) if self.then else result

    def verify(self, result):
        assert self.has_answer
        outputs = [np.asarray(leaf) for leaf in trees.leaves(result)]
        for answer, output in zip(self.expected, outputs, strict=True) if self.expected else ():
            verdict = compare(answer, output)
            assert verdict.problem is None, f"{self.id}: {verdict}"
        if self.check:
            self.check(*outputs)


def f32(values):
    return np.array(values, F32)


def i32(values):
    return np.array(values, I32)


def near(values, dtype=F32):
    """Within the dtype's tier."""
    return Answer.of(np.array(values, np.float64), dtype)


def bits(values, dtype=None):
    array = np.array(values, dtype)
    return Answer.of(array, array.dtype)


def exactly(values, dtype=F32):
    """Bit for bit, except that a zero may have either sign."""
    array = np.array(values, dtype)
    return Answer.of(AnyOf(np.stack([array, np.where(array == 0, -array, array)])), dtype)


def from_hex(text, dtype=U8):
    return np.frombuffer(bytes.fromhex(text), dtype)


def edited(array, *changes):
    copy = array.copy()
    for index, value in changes:
        copy[index] = value
    return copy


def affine(codes, scales, offsets=0, *, bits=4, group_size=64, dtype=F32):
    """Packs codes [..., K]. Scales and offsets broadcast to [..., K / group_size]."""
    codes = np.asarray(codes, U8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    packed = np.packbits(stream.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little").view(U32)
    groups = (*codes.shape[:-1], codes.shape[-1] // group_size)
    scales, offsets = (np.broadcast_to(part, groups).astype(dtype, order="C") for part in (scales, offsets))
    return AffineWeight(packed, scales, offsets, bits=bits, group_size=group_size)


QUANTIZERS = {"int8": "quantize_kv_int8", "fp8": "quantize_kv_fp8_per_token", "int4": "quantize_kv_int4"}


def _linears():
    weight = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1]], BF16)
    answer = exactly([[1, 2, 3, 6], [4, 5, 6, 15]], BF16)
    yield SpecExample("linear", "linear", (np.array([[1, 2, 3], [4, 5, 6]], BF16), weight), {}, (answer,))

    codes = np.repeat([[[0], [0]], [[1], [2]]], 64, axis=-1)
    for width in (4, 8):
        bank = affine(
            codes, [[[1], [1]], [[0.5], [0.25]]], [[[0], [0]], [[-1], [0.5]]], bits=width, dtype=BF16
        )
        for index, row in ((0, [0, 0]), (1, [-32, 64]), (-1, [0, 0]), (2, [-32, 64]), (FAR, [-32, 64])):
            yield SpecExample(
                f"matrix {index} of two, {width} bits",
                "affine_linear",
                (np.ones((1, 64), BF16), bank, np.int32(index)),
                expected=(exactly([row], BF16),),
                raises=() if index in (0, 1) else (f"matrix_index is {index}", "matrices is 2"),
            )

    for n in (1, 4, 33):
        scales = np.arange(1, n + 1)[:, None]
        arrays = np.ones((1, 64), F32), affine(np.ones((n, 64)), scales)
        yield SpecExample(f"partial tile, N={n}", "affine_linear", arrays, {}, (near(64 * scales.T),))

    one, zero = np.ones((1, 1), F32), np.zeros((1, 1), F32)
    counting = AffineWeight(np.array([[0x76543210, 0xFEDCBA98] * 4], U32), one, zero)
    for constants, form in enumerate(("an argument", "a constant")):
        yield SpecExample(
            f"order of nibbles in {form}",
            "affine_linear",
            (np.eye(64, dtype=F32), counting),
            expected=(near(np.arange(64)[:, None] % 16),),
            constants=constants,
        )

    first_words = {
        2: [0xE4E4E4E4],
        3: [0x88FAC688, 0xC688FAC6, 0xFAC688FA],
        5: [0x8A418820, 0xC5A92839, 0xCA307B9A],
        6: [0x440C2040, 0xA2481C61, 0x3CE34C2C],
        8: [0x03020100, 0x07060504],
    }
    for width, words in first_words.items():
        codes = np.arange(64) % 2**width
        weight = affine([codes], 1, bits=width)
        assert weight.packed[0, : len(words)].tolist() == words
        arrays = np.eye(64, dtype=F32), weight
        yield SpecExample(f"order of {width}-bit codes", "affine_linear", arrays, {}, (near(codes[:, None]),))

    parts = np.full((2, 32), 0x01010101, U32), np.ones((2, 4), F32), np.zeros((2, 4), F32)
    arrays = np.ones((1, 128), F32), AffineWeight(*parts, bits=8, group_size=32)
    yield SpecExample("shapes that fit two formats", "affine_linear", arrays, {}, (near([[128, 128]]),))


def _round_trip(name, format, x, **fields):
    return SpecExample(f"{format} {name}", QUANTIZERS[format], (x,), then="de" + QUANTIZERS[format], **fields)


def _sine_fixture(format, dim, scale, first_bytes, largest_error):
    x = (f32(0.5) * np.sin(f32(0.1) * np.arange(8 * dim, dtype=F32))).reshape(8, dim)

    def check_codes(codes, scales, zeros=None):
        assert codes.tobytes().startswith(first_bytes)
        np.testing.assert_allclose(scales.flat[0], scale, rtol=5e-6)
        if format == "int4":
            np.testing.assert_allclose(zeros.flat[0], -0.49996164, rtol=2e-7)

    def check_decoded(decoded):
        np.testing.assert_allclose(np.abs(decoded - x).max(), largest_error, rtol=5e-4)
        parts = reference_quantize(x, format, 64 if format == "int4" else None)
        cache = QuantizedKV(*(part.choices[0] for part in parts), format=format)
        np.testing.assert_allclose(decoded, reference_decode(cache), rtol=1e-5, atol=1e-7)

    yield SpecExample(f"{format} codes of a sine", QUANTIZERS[format], (x,), check=check_codes)
    yield _round_trip("round trip of a sine", format, x, check=check_decoded)


def _quantizers():
    one = bits([1], F32)
    x = f32([[127, 0.5, 1.5, 2.5, -2.5]])
    yield SpecExample("int8 ties", "quantize_kv_int8", (x,), {}, (bits([[127, 0, 2, 2, -2]], I8), one))
    answers = bits([from_hex("F0 20")]), bits([[1]], F32), exactly([[0]])
    yield SpecExample("int4 ties", "quantize_kv_int4", (f32([[0, 15, 0.5, 1.5]]),), {}, answers)
    x, codes = f32([[448, -448, 1, 17, 19, 2**-9, 2**-10]]), from_hex("7E FE 38 58 5A 01 00")[None]
    yield SpecExample("fp8 ties", "quantize_kv_fp8_per_token", (x,), {}, (bits(codes.view(FP8)), one))
    answer = exactly([[896, -896, 2, 32, 40, 2**-8, 0]])
    yield SpecExample("fp8 codes as bytes", "dequantize_kv_fp8_per_token", (codes, f32([2])), {}, (answer,))

    yield from _sine_fixture("int8", 32, 0.00393533, bytes([0, 13, 25, 38, 49, 61, 72, 82]), 0.001968)
    yield from _sine_fixture("fp8", 32, 0.0011156, bytes.fromhex("00 63 6B 70 73 75 78 79"), 0.01769)
    yield from _sine_fixture("int4", 64, 0.0666499, bytes.fromhex("88 A9 BA CC"), 0.03329)

    def check_constant_rows(decoded):
        assert (decoded[0] == 0).all()
        np.testing.assert_allclose(decoded[1], 3, rtol=4e-7)

    for format in QUANTIZERS:
        yield _round_trip(
            "constant rows", format, np.repeat(f32([[0], [3]]), 64, 1), check=check_constant_rows
        )

    # Rows of zeros, too small to scale, with NaN, with each infinity, and sound.
    for format, top, dtype in (("int8", 127, I8), ("fp8", 448, FP8)):
        x = f32([[0, 0], [2**-122, 0], [1, NAN], [INF, 1], [1, -INF], [top, -2]])
        answers = bits([[0, 0]] * 5 + [[top, -2]], dtype), bits([1, 1, NAN, NAN, NAN, 1], F32)
        yield SpecExample(f"{format} rows with no range", QUANTIZERS[format], (x,), {}, answers)
        answer = exactly([[0, 0]] * 2 + [[NAN, NAN]] * 3 + [[top, -2]])
        yield _round_trip("rows with no range, decoded", format, x, expected=(answer,))
    # The same for the first group of a row. The short second group is sound, and far from 0.
    firsts = [[3, 3], [2**-124, 0], [1, NAN], [INF, 1], [1, -INF], [INF, INF], [3e38, -3e38]]
    x, options = f32([pair * 16 + [100, 115] for pair in firsts]), {"group_size": 32}
    answers = (
        bits([[0] * 16 + [0xF0]] * 7, U8),
        bits([[1, 1]] * 2 + [[NAN, 1]] * 5, F32),
        exactly([[3, 100]] + [[0, 100]] * 6),
    )
    yield SpecExample("int4 groups with no range", "quantize_kv_int4", (x,), options, answers)
    answer = exactly([[value] * 32 + [100, 115] for value in [3, 0] + [NAN] * 5])
    yield _round_trip("groups with no range, decoded", "int4", x, options=options, expected=(answer,))

    x = f32([[448, 464, 465, 1000, -1000, INF, -INF, NAN]])
    yield SpecExample("fp8 overflow", "to_fp8", (x,), {}, (bits([[448] * 4 + [-448, 448, -448, NAN]], FP8),))
    for name, dtype in (("bf16", BF16), ("f16", F16)):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        x = every[np.isfinite(every.astype(F32))].reshape(-1, 128)
        answer = bits(np.clip(x.astype(F32), -448, 448).astype(FP8))
        yield SpecExample(f"fp8 of every finite {name}", "to_fp8", (x,), {}, (answer,))


def _basic_ops():
    x, options = np.arange(32, dtype=F32)[None], {"q_dim": 16, "kv_dim": 8}
    answers = tuple(bits([range(*ends)], F32) for ends in ((0, 16), (16, 24), (24, 32)))
    yield SpecExample("q, k and v in order", "split_qkv", (x,), options, answers)
    arrays = f32([[3, 4]]), f32([1, 1])
    yield SpecExample("norm of 3, 4", "rms_norm", arrays, {"eps": 0}, (near([[0.848528, 1.131371]]),))
    arrays = np.full((1, 64), 60000, F16), np.ones(64, F16)
    yield SpecExample("squares that overflow f16", "rms_norm", arrays, {}, (near(np.ones((1, 64)), F16),))
    # Unrounded, the first sum would be 1 + 2**-8, and its norm the next bf16 after 1.5.
    ones = np.ones((1, 64), BF16)
    arrays = ones, edited(np.zeros_like(ones), ((0, 0), 2**-8)), np.full(64, 1.5, BF16)
    answers = exactly(ones, BF16), exactly(ones * 1.5, BF16)
    yield SpecExample("the sum is rounded before the norm", "fused_add_rms_norm", arrays, {"eps": 0}, answers)
    x = f32([[-1e4, -100, 0, 1, 100, 2, 2, 2, 2, 2]])
    yield SpecExample("gates far from 0", "silu_mul", (x,), {}, (near([[0, 0, 0, 1.4621172, 200]]),))

    x = f32(
        [[1, 5, 5], [NAN, -3, NAN], [NAN] * 3, [-INF] * 3, [NAN, -INF, -INF], [-0.0, 0, -1], [1, INF, INF]]
    )
    yield SpecExample("ties and NaN", "argmax_rows", (x,), {}, (bits([1, 1, 0, 0, 0, 0, 1], I32),))

    # Row 0 turns nothing. Row 1 turns the first pair by a quarter and the second by a half.
    x, weight = f32([[[1, 2, 2, 4]]]), f32([1, 1, 1, 2])
    tables = f32([[1, 1], [0, -1]]), f32([[0, 0], [1, 0]])
    for mode, row in enumerate(([1, 2, 2, 4], [-0.8, -0.8, 0.4, -3.2], [-2, -2, 1, -4], [-2, 1, -2, -4])):
        arrays = x, weight, *tables, np.int32(1)
        yield SpecExample(
            f"RoPE mode {mode}", "qk_norm_rope", arrays, {"mode": mode, "eps": 0}, (near([[row]]),)
        )
    for offset in (-1, LOWEST, 2, FAR, HIGHEST):
        yield SpecExample(
            f"RoPE at position {offset}",
            "qk_norm_rope",
            (np.repeat(x, 2, axis=0), None, *tables, np.int32(offset)),
            {"mode": 2},
            (near([[[1, 2, 2, 4] if offset < 0 else [-2, -2, 1, -4]] * 2]),),
            raises=(f"pos_offset is {offset}", "2 positions"),
        )

    dense = np.repeat(f32([[1], [2], [3]]), 64, axis=1)
    for (kind, table), bad in itertools.product(
        (("dense", dense), ("packed", affine(dense, 1))), (-1, 3, FAR)
    ):
        yield SpecExample(
            f"id {bad} in a {kind} table",
            "embedding_lookup",
            (table, i32([1, bad])),
            expected=(exactly(dense[[1, 0 if bad < 0 else 2]]),),
            raises=(f"ids is {bad} at position 1", "0 to 2"),
        )


def _experts():
    def bank(codes, dtype):
        return affine(np.repeat(codes[..., None], 64, axis=-1), 1 / 64, dtype=dtype)

    expert = np.arange(3)[:, None]
    # Experts 2 and 0 give gates of 3 and 1, and ups of 1.
    hidden = np.repeat([[[2.8577224], [0.7310586]]], 64, axis=-1)
    for (name, dtype), chosen in (
        (("bf16", BF16), [2, 0]),
        *((("f32", F32), chosen) for chosen in ([2, 0], [3, -1], [FAR, LOWEST])),
    ):
        gate, up = bank(expert + np.ones(64), dtype), bank(np.ones((3, 64)), dtype)
        down, x, experts = bank(expert + np.array([1, 2]), dtype), np.ones((1, 64), dtype), i32([chosen])
        raises = () if chosen == [2, 0] else (f"experts is {chosen[0]} at position 0, 0", "0 to 2")
        for op, arrays, answer in (
            ("gather_qmm", (x, down, experts), [[[3, 4], [1, 2]]]),
            ("expert_gate", (x, gate, up, experts), hidden),
            ("expert_reduce", (hidden.astype(dtype), down, experts, f32([[0.25, 0.75]])), [[2.6916, 3.9543]]),
        ):
            yield SpecExample(
                f"{op} of {chosen} in {name}", op, arrays, {}, (near(answer, dtype),), raises=raises
            )

    spoiled = affine(np.ones((2, 1, 64)), [[[1 / 64]], [[NAN]]])
    arrays = np.ones((3, 64), F32), spoiled, i32([[0]] * 3)
    yield SpecExample("NaN in an unused expert", "gather_qmm", arrays, {}, (near([[[1]]] * 3),))
    arrays = np.ones((1, 64), BF16), affine(np.ones((1, 1, 64)), 1, dtype=F16), i32([[0]])
    yield SpecExample("bf16 with f16 scales gives f32", "gather_qmm", arrays, {}, (near([[[64]]]),))


def _w8a8():
    x, codes, scale = f32([[127, 63.5, -1.9, 0.9]]), np.array([[127, 64, -2, 1]], I8), bits([[1]], F32)
    yield SpecExample(
        "rounded, not truncated", "quantize_tensor", (x,), {"dtype": "int8"}, (bits(codes), scale)
    )
    options = {"dtype": "int8", "dim": 0}
    yield SpecExample("along columns", "quantize_tensor", (x.T.copy(),), options, (bits(codes.T), scale))

    weight = np.array([[1, 2]], I8), f32([0.5])
    for x_q_dtype, answer in (("int8", 65.5), (None, 65), ("f32", 65)):
        arrays, options = (f32([[127, 1.5]]), *weight), {"x_q_dtype": x_q_dtype}
        yield SpecExample(
            f"activations in {x_q_dtype}", "quantized_matmul", arrays, options, (near([[answer]]),)
        )
    arrays, options = (f32([[0, 0], [NAN, 1], [INF, 1], [127, 1]]), *weight), {"x_q_dtype": "int8"}
    yield SpecExample(
        "rows with no range", "quantized_matmul", arrays, options, (near([[0], [NAN], [NAN], [64.5]]),)
    )

    # The products add up far past 2**24, where f32 would drop their last bits, and then cancel.
    x = f32([[127] * 65534 + [1]])
    w_q = np.array([[127] * 32767 + [-127] * 32767 + [1]], I8)
    yield SpecExample(
        "int32 sums are exact", "quantized_matmul", (x, w_q, f32([1])), options, (exactly([[1]]),)
    )
    arrays = np.full((1, 131071), -127, F32), np.full((1, 131071), -128, I8), f32([1])
    yield SpecExample(
        "the largest int32 sum", "quantized_matmul", arrays, options, (near([[131071 * 127 * 128]]),)
    )


SEVEN_SLICES = i32([[57, 64, 96, 134, 167, 200, 483], [0, 7, 39, 71, 72, 73, 74], [7, 32, 32, 1, 1, 1, 9]])


def _cache_updates():
    new_kv = np.random.default_rng(0).standard_normal((128, 2, 128)).astype(BF16)
    cache = np.zeros((640, 2, 128), BF16)

    def update(name, changes=(), count=7, written=None, raises=()):
        """`written` lists the slices that land."""
        result = cache.copy()
        for to, source, length in SEVEN_SLICES.T[list(written or ())]:
            result[to : to + length] = new_kv[source : source + length]
        arrays = new_kv, edited(SEVEN_SLICES, *changes), cache, i32([count])
        answers = () if written is None else (bits(result),)
        return SpecExample(name, "kv_cache_update", arrays, {"page_size": 32}, answers, raises=raises)

    yield update("seven slices", written=range(7))
    yield update("no slices", count=0, written=())
    yield update("wild padding", [(np.s_[:, 5], -1), (np.s_[:, 6], FAR)], count=5, written=range(5))
    yield update("sources that start late", [(np.s_[:, 0], SEVEN_SLICES[:, 6])], count=1, written=[6])
    yield update("slices out of order", [(np.s_[:], SEVEN_SLICES[:, ::-1])], written=range(7))
    yield update("a count of -1", count=-1, written=(), raises=("num_slices is -1", "0 to 7"))
    yield update("a count past the table", count=8, written=range(7), raises=("num_slices is 8", "0 to 7"))
    for row, value, facts in (
        (1, -1, ["new_kv_start=-1"]),
        (0, -1, ["kv_cache_start=-1"]),
        *((2, length, [f"slice_len={length}", "page_size=32"]) for length in (0, 33, LOWEST, HIGHEST)),
        *((1, at, [f"new_kv_start={at}", "slice_len=7", "128 rows"]) for at in (122, 128, HIGHEST)),
        *((0, at, [f"kv_cache_start={at}", "slice_len=7", "640 rows"]) for at in (634, 640, FAR, HIGHEST)),
    ):
        yield update(facts[0], [((row, 0), value)], written=range(1, 7), raises=("slice 0", *facts))
    facts = "slice 0", "kv_cache_start=31", "slice_len=32", "page 0", "page 1"
    yield update("a slice across two pages", [((0, 0), 31), ((2, 0), 32)], raises=facts)
    facts = "slice 0 ends at row 7", "slice 1, starts at 8"
    yield update("a gap between sources", [((1, 1), 8)], raises=facts)
    yield update("overlapping sources", [((1, 1), 6)], raises=("slice 0 ends at row 7", "starts at 6"))
    facts = "slice 3 writes rows [134, 135)", "slice 4 writes [134, 135)"
    yield update("overlapping destinations", [((0, 4), 134)], raises=facts)
    yield update("two faults", [((0, 2), 640), ((1, 3), -1)], raises=("slice 2", "kv_cache_start=640"))

    # The second slice is dropped, and must leave codes, scales and zeros alone.
    new_kv, slices = f32([[[448, -2]], [[9, 9]]]), i32([[1, 2], [0, 1], [1, 1]])
    as_bytes = QuantizedKV(np.zeros((2, 1, 2), U8), f32([[7], [7]]), format="fp8")
    int4 = QuantizedKV.empty((2, 1, 2), format="int4")
    for name, empty, answers in (
        ("fp8 bytes", as_bytes, (bits([[[0, 0]], [[0x7E, 0xC0]]], U8), bits([[7], [1]], F32))),
        ("int4", int4, (bits([[[0]], [[0x0F]]], U8), near([[[1]], [[30]]]), bits([[[0]], [[-2]]], F32))),
    ):
        arrays, facts = (new_kv, slices, empty, i32([2])), ("slice 1", "kv_cache_start=2")
        yield SpecExample(
            f"past the end of {name}", "kv_cache_update", arrays, {"page_size": 2}, answers, raises=facts
        )

    # Two heads, so that a row past the end of the first would land in the second.
    cache, new = np.zeros((2, 3, 1), F32), f32([[[1], [2]]] * 2)
    for start, row in (
        (0, [1, 2, 0]),
        (1, [0, 1, 2]),
        (-1, [2, 0, 0]),
        (2, [0, 0, 1]),
        *((start, [0, 0, 0]) for start in (3, FAR, LOWEST, HIGHEST)),
    ):
        keys = f32([row] * 2)[..., None]
        yield SpecExample(
            f"append at {start}",
            "kv_cache_append",
            (cache, cache + 10, new, new + 10, np.int32(start)),
            expected=(bits(keys), bits(keys + 10)),
            raises=() if start in (0, 1) else (f"cache_len is {start}", "0 to 1", "3 positions"),
        )


def _rows(values, dim=32):
    """[len(values), 1, dim]: one head, with each value in every channel."""
    return np.repeat(f32(values)[:, None, None], dim, axis=-1)


def _pages(keys, values, page_size):
    return np.concatenate([keys, values], axis=1).reshape(-1, page_size, 2, keys.shape[-1])


def _paged(name, q, pages, kv_lens, table, cu_q_lens, answer=None, count=None, raises=(), **options):
    indices = map(i32, (kv_lens, table, cu_q_lens, [len(kv_lens) if count is None else count]))
    answers = () if answer is None else (near(answer),)
    options = {"sm_scale": 1.0} | options
    return SpecExample(name, "ragged_paged_attention", (q, pages, *indices), options, answers, raises=raises)


def _paged_attention():
    q, padding = _rows([0, 0, NAN]), [NAN] * 13
    pages = _pages(_rows([1, 1, 1, *padding]), _rows([1, 2, 6, *padding]), 16)
    yield _paged("causal means", q, pages, [3], [[0]], [0, 2], _rows([1.5, 3, 0]))
    yield _paged("a window of 2", q, pages, [3], [[0]], [0, 2], _rows([1.5, 4, 0]), sliding_window=2)
    yield _paged("a huge window", q, pages, [3], [[0]], [0, 2], _rows([1.5, 3, 0]), sliding_window=2**40)
    yield _paged("NaN in unused slots", q, pages, [3], [[0]], [0, 1], _rows([3, 0, 0]))
    yield _paged("no sequences", q, pages, [FAR], [[-1]], [0, FAR], _rows([0, 0, 0]), count=0)
    scales = f32([[[1, 1], [1, 2], [1, 6]] + [[NAN, NAN]] * 13])
    for format, codes, parts in (
        ("int8", np.ones(pages.shape, I8), [scales]),
        ("fp8", np.where(np.isnan(pages), NAN, 1).astype(FP8), [scales]),
        ("int4", np.full((1, 16, 2, 16), 0x11, U8), [scales[..., None] / 2] * 2),
    ):
        cache = QuantizedKV(codes, *parts, format=format)
        yield _paged(f"NaN in unused {format} scales", q, cache, [3], [[0]], [0, 1], _rows([3, 0, 0]))

    # Keys of 0 and 1 once scaled, and values of 0 and 1, so the second query gives sigmoid(1).
    channel, scales = np.eye(32, dtype=F32)[0], f32([[[0.25, 0.5]] * 2])
    stored = _pages(_rows([0, 4]), _rows([0, 2]), 2) * channel
    nibbles, groups = stored[..., ::2].astype(U8), scales[..., None]
    for (name, cache, options), (step, answer) in itertools.product(
        (
            ("int8 pages", stored.astype(I8), {"k_scale": 0.25, "v_scale": 0.5}),
            ("fp8 pages", stored.astype(FP8), {"k_scale": 0.25, "v_scale": 0.5}),
            ("int8 rows", QuantizedKV(stored.astype(I8), scales, format="int8"), {}),
            ("fp8 rows", QuantizedKV(stored.astype(FP8).view(U8), scales, format="fp8"), {}),
            ("int4 groups", QuantizedKV(nibbles, groups, 0 * groups, format="int4"), {}),
        ),
        (("prefill", [0, 0.73106]), ("decode", [0.73106])),
    ):
        q, answer = _rows([1] * len(answer)) * channel, _rows(answer) * channel
        yield _paged(f"scales of {name} in {step}", q, cache, [2], [[0]], [0, len(q)], answer, **options)
    q, pages = _rows([1e4]) * channel, stored * scales[..., None]
    yield _paged("a huge score", q, pages, [2], [[0]], [0, 1], _rows([1]) * channel)
    yield _paged("a capped score", q, pages, [2], [[0]], [0, 1], _rows([0.73106]) * channel, soft_cap=1)

    # Page 0 holds 1s and page 1 holds 5s. The second sequence is padding unless the count is 2.
    q, pages = _rows([0, 0]), _pages(_rows([0] * 8), _rows([1] * 4 + [5] * 4), 4)

    def batch(name, lengths=(4, 4), first=(1, -1, FAR), bounds=(0, 1, 2), count=1, answer=None, raises=()):
        answer = None if answer is None else _rows(answer)
        return _paged(name, q, pages, lengths, [first, [0, 0, 0]], bounds, answer, count, raises)

    yield batch("unused table entries", answer=[5, 0])
    yield batch("unused entries beside a longer sequence", (4, 12), count=2, answer=[5, 1])
    yield batch("page -1 in use", (5, 4), answer=[4.2, 0], raises=("page_indices is -1 at position 0, 1",))
    for page in (2, FAR, HIGHEST):
        facts = f"page_indices is {page}", "0 to 1"
        yield batch(f"page {page} in use", first=(page, 0, 0), count=2, answer=[5, 1], raises=facts)
    yield batch("too many sequences", count=3, answer=[5, 1], raises=("num_seqs is 3", "0 to 2"))
    yield batch("a negative count of sequences", count=-1, answer=[0, 0], raises=("num_seqs is -1",))
    for length, needed in ((13, 4), (HIGHEST, 2**29)):
        facts = "sequence 1", f"kv_len={length}", f"{needed} pages", "pages_per_seq=3"
        yield batch(f"kv_len={length}", (4, length), count=2, answer=[5, 1], raises=facts)
    for length in (0, LOWEST):
        facts = "sequence 1", "q_len=1", f"kv_len={length}"
        yield batch(f"kv_len={length}", (4, length), count=2, answer=[5, 0], raises=facts)
    for end in (3, HIGHEST):
        facts = f"cu_q_lens[1] is {end}", "2 rows"
        yield batch(f"{end} queries", bounds=(0, end, 0), answer=[5, 5], raises=facts)
    yield batch(
        "decreasing bounds", bounds=(0, 2, 1), count=2, answer=[5, 5], raises=("from 2 to 1", "sequence 1")
    )
    yield batch("a negative first bound", bounds=(-1, 1, 2), answer=[5, 0], raises=("cu_q_lens[0] is -1",))


def _flash_attention():
    def heads(values):
        return _rows(values).reshape(1, 1, -1, 32)

    def flash(name, pos_offset, kv_len, answer, last=NAN, raises=(), **options):
        arrays = heads([0, 0]), heads([1, 1, 1, last]), heads([1, 2, 6, last]), *i32([pos_offset, kv_len])
        return SpecExample(name, "flash_attention", arrays, options, (near(heads(answer)),), raises=raises)

    yield flash("causal from 0", 0, 3, [1, 1.5])
    yield flash("causal from 1", 1, 3, [1.5, 3])
    yield flash("causal from far past the keys", HIGHEST, 3, [3, 3])
    yield flash("no visible key", 0, 0, [0, 0])
    yield flash("a window of 0 is none", 1, 3, [1.5, 3], sliding_window=0)
    yield flash("a window ends at kv_len", 2, 3, [4, 4], sliding_window=2)
    yield flash("not causal ignores the window", 0, 3, [3, 3], causal=False, sliding_window=1)
    yield flash("a negative position", -1, 3, [1, 1.5], raises=("pos_offset is -1",))
    yield flash("a negative kv_len", 0, -1, [0, 0], raises=("kv_len is -1", "0 to 4"))
    for length in (5, FAR):
        yield flash(
            f"{length} keys in 4", 3, length, [4, 4], last=7, raises=(f"kv_len is {length}", "0 to 4")
        )


EXAMPLES = [
    *_linears(),
    *_quantizers(),
    *_basic_ops(),
    *_experts(),
    *_w8a8(),
    *_cache_updates(),
    *_paged_attention(),
    *_flash_attention(),
]

# Caches of just over 2**31 elements, given by shape alone. Compiling one must fail and state the limit.
TOO_LARGE = [
    SpecExample(
        "a write past 2 GiB",
        "kv_cache_update",
        (
            np.full((1, 8, 128), 5, I8),
            i32([[2**21], [0], [1]]),
            jax.ShapeDtypeStruct((2**21 + 16, 8, 128), I8),
            i32([1]),
        ),
        {"page_size": 16},
        raises=("2**31",),
    ),
    _paged(
        "a read past 2 GiB",
        np.zeros((1, 4, 128), F32),
        jax.ShapeDtypeStruct((131073, 16, 8, 128), I8),
        [1],
        [[131072]],
        [0, 1],
        raises=("2**31",),
    ),
]
