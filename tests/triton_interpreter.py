"""Runs the CUDA target's launches in Triton's interpreter, with every access checked.

The interpreter has no bf16 or fp8 arithmetic and no PTX. Both are added here, from ml_dtypes and from the
PTX manual, so that the kernels run just as they are compiled.
"""

import contextlib
import dataclasses
import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction

from quiree.runtime.dtypes import BF16, F16, F32, FP8, U8, U32
from quiree.runtime.trees import Tensor
from quiree.targets.cuda.device.compiling import kernel_named, pointer_name, with_triton_dtypes

BUILDER = interpreter.interpreter_builder
AS_BITS = {"bf16": BF16, "fp8e4nv": FP8}


def values_of(handle):
    return handle.data.view(AS_BITS.get(handle.dtype.scalar.name, handle.data.dtype))


def cast(source, to, rounding=None):
    stored, values = interpreter._get_np_dtype(to), values_of(source)
    values = values.astype(F32) if values.dtype in AS_BITS.values() else values
    return TensorHandle(values.astype(AS_BITS.get(to.scalar.name, stored)).view(stored), to.scalar)


def halves(values):
    high = values.astype(BF16).astype(F32)
    return high, (values - high).astype(BF16)


def dot(left, right, sums, precision, longest_sum):
    """Each element is summed alike, which BLAS does not promise."""
    pairs = [(values_of(left), values_of(right))]
    if left.data.dtype == F32:
        assert precision.name == "BF16x3"
        pairs = list(itertools.product(halves(left.data), halves(right.data)))[:3]
    total = sum(np.einsum("ik,kj->ij", a.astype(np.float64), b.astype(np.float64)) for a, b in pairs)
    return TensorHandle((total + sums.data).astype(sums.data.dtype), sums.dtype.scalar)


def look_up(a, b, c, table):
    rows = [row for row in range(8) if table >> row & 1]
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows]
    return functools.reduce(np.bitwise_or, terms)


def both_words(low, high):
    return high.astype(np.uint64) << 32 | low


def permute(low, high, selectors):
    """A selector's top bit asks for the byte's sign, eight times."""
    digits = [selectors >> 4 * at for at in range(4)]
    picked = [(both_words(low, high) >> 8 * (digit & 7) & 255, digit & 8) for digit in digits]
    return sum(np.where(sign, (byte >> 7) * 255, byte) << 8 * at for at, (byte, sign) in enumerate(picked))


def fma_pairs(dtype, *words):
    a, b, c = (np.ascontiguousarray(word).view(dtype).astype(np.float64) for word in words)
    return (a * b + c).astype(dtype).view(U32)


INSTRUCTIONS = {
    "lop3.b32": look_up,
    "prmt.b32": permute,
    "shf.r.wrap.b32": lambda low, high, shift: both_words(low, high) >> shift % 32,
    "fma.rn.bf16x2": functools.partial(fma_pairs, BF16),
    "fma.rn.f16x2": functools.partial(fma_pairs, F16),
}


def instruction(text, constraints, handles, types, is_pure, pack):
    name, result, *sources = text.replace(",", "").removesuffix(";").split()
    if name == "mov.b32":
        return SimpleNamespace(get_result=lambda number: handles[0])
    assert (result, constraints, pack) == ("$0", "=r,r,r,r", 1)
    assert all(handle.data.dtype == U32 for handle in handles)
    operands = [handles[int(s[1:]) - 1].data if s.startswith("$") else int(s, 0) for s in sources]
    handle = TensorHandle(INSTRUCTIONS[name](*operands).astype(U32), tl.uint32)
    return SimpleNamespace(get_result=lambda number: handle)


class Memory:
    """One launch's arrays, so far apart that a stray index can't reach one from another."""

    APART = 40

    def __init__(self):
        self.arrays, self.written = [None], {}

    def bind(self, leaf, capability):
        number = len(self.arrays)
        if isinstance(leaf, Tensor):
            # NaN, or an index of -1, wherever nothing is written.
            self.arrays.append(np.full(leaf.nbytes, 255, U8))
            self.written[number] = np.zeros(leaf.size, int)
        else:
            self.arrays.append(np.frombuffer(np.asarray(leaf).tobytes(), U8))
        kind = tl.str_to_ty(pointer_name(leaf.dtype, capability), None)
        return tl.tensor(TensorHandle(np.array([number << self.APART], np.uint64), kind), kind)

    def _accesses(self, pointers, mask):
        """For each array that is reached: its number, which of the pointers lead there, and to where."""
        dtype, numbers = interpreter._get_np_dtype(pointers.get_element_ty()), pointers.data >> self.APART
        for number in np.unique(numbers[mask]):
            chosen, array = mask & (numbers == number), self.arrays[number]
            offsets = pointers.data[chosen] % 2**self.APART
            assert not (offsets % dtype.itemsize).any()
            assert offsets.max() + dtype.itemsize <= array.size, "an access is outside its array"
            yield number, chosen, array.view(dtype), offsets // dtype.itemsize

    def load(self, pointers, mask, other, *hints):
        kind, mask = pointers.get_element_ty(), np.broadcast_to(mask.data, pointers.data.shape)
        loaded = np.empty(mask.shape, interpreter._get_np_dtype(kind))
        if not mask.all():
            loaded[...] = other.data
        for _, chosen, array, at in self._accesses(pointers, mask):
            loaded[chosen] = array[at]
        return TensorHandle(loaded, kind)

    def store(self, pointers, values, mask, *hints):
        for number, chosen, array, at in self._accesses(
            pointers, np.broadcast_to(mask.data, values.data.shape)
        ):
            array[at] = values.data[chosen]
            np.add.at(self.written[number], at, 1)


@contextlib.contextmanager
def interpreting(kernel, memory):
    """With no TRITON_INTERPRET, so that the same process can still compile."""

    def call(function, *arguments, **keywords):
        rewritten = (
            InterpretedFunction.rewritten_fn.get(function.fn) or InterpretedFunction(function.fn).rewrite()
        )
        return rewritten(*arguments, **keywords)

    additions = {
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "create_dot": dot,
        "create_inline_asm": instruction,
    }
    additions |= {"create_masked_load": memory.load, "create_masked_store": memory.store}
    additions["options"] = dataclasses.replace(
        BUILDER.options, allowed_dot_input_precisions=("tf32", "bf16x3")
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(JITFunction, "__call__", call))
        stack.enter_context(mock.patch.multiple(BUILDER, **additions))
        stack.enter_context(np.errstate(all="ignore"))
        for function in kernel, tl.zeros:  # Triton's own library reaches the language by another name.
            stack.callback(interpreter._patch_lang(function.fn).restore)
        yield


def run(variant, launch, *, may_overlap=False):
    """Stands in for `launch.run`."""
    memory, kernel = Memory(), kernel_named(launch.kernel)
    pointers = jax.tree.map(lambda leaf: memory.bind(leaf, variant.capability), launch.arguments)
    with interpreting(kernel, memory):
        BUILDER.set_grid_dim(*launch.grid)
        for program in itertools.product(*map(range, launch.grid)):
            BUILDER.set_grid_idx(*program)
            kernel(*pointers, with_triton_dtypes(launch.constants))
    assert may_overlap or all(counts.max() <= 1 for counts in memory.written.values()), "two stores race"
    outputs = [leaf for leaf in jax.tree.leaves(launch.arguments) if isinstance(leaf, Tensor)]
    return [
        memory.arrays[number].view(output.dtype).reshape(output.shape)
        for number, output in zip(memory.written, outputs, strict=True)
    ]
