"""Runs the PTX that Triton generates, by the PTX manual, with a workgroup's threads in lockstep.

It checks register layouts, addresses and their alignment, and that asynchronous work is waited for. It can't
see a missing barrier, and its tensor cores round once.
"""

import itertools
import operator
import re

import jax
import numpy as np

from quiree.runtime.dtypes import BF16, F16, F32, FP8, U8, U32
from quiree.runtime.trees import Tensor
from quiree.targets.cuda import launch
from triton_interpreter import INSTRUCTIONS

TYPES = {"pred": U8, "bf16": BF16, "f16": F16, "f32": F32, "e4m3": FP8} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in ("bu", "uu", "si")
    for bits in (8, 16, 32, 64)
}
APART = 40
IDLE = "bar", "fence"
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARISONS |= {"num": lambda a, b: (a == a) & (b == b), "nan": lambda a, b: (a != a) | (b != b)}
ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "abs": np.abs, "min": np.fmin, "max": np.fmax, "ex2": np.exp2, "popc": np.bitwise_count,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "mad": lambda a, b, c: a * b + c, "fma": lambda a, b, c: a * b + c,
}  # fmt: skip


def parse(text):
    """Each instruction as (predicate, the parts of its name, operands), and where each label is."""
    code, labels = [], {}
    body = re.sub(r"\.(reg|pragma) [^;]*;", "", text[text.index("{", text.index(".entry")) :])
    for label, statement in re.findall(r"(\$\w+):|([^;\s{}][^;]*);", body):
        if label:
            labels[label] = len(code)
            continue
        predicate, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
        operands = re.findall(r"\{.*?\}|[^,]+", re.sub(r"\s", "", rest))
        operands = [text[1:-1].split(",") if text[0] == "{" else text for text in operands]
        code.append((predicate, re.sub(r"::\w+", "", name).split("."), operands))
    return code, labels


def fragment(groups):
    """[32, 4 * groups] rows and columns: where a warp's threads hold the sums of a 16-row tile."""
    lane, item = np.arange(32)[:, None], np.arange(4 * groups)
    return lane // 4 + item // 2 % 2 * 8, item // 4 * 8 + lane % 4 * 2 + item % 2


class Workgroup:
    def __init__(self, memory, threads, shared_bytes, specials):
        self.memory, self.thread, self.shared = memory, np.arange(threads), np.full(shared_bytes, 255, U8)
        self.registers = {name: np.full(threads, value, np.uint64) for name, value in specials.items()}
        self.registers["%tid.x"] = self.thread.astype(np.uint64)
        self.registers["%laneid"] = self.registers["%tid.x"] % 32
        # For each kind of asynchronous work, its groups. The last is still open.
        self.pending = {"cp": [[]], "wgmma": [[]]}

    def run(self, code, labels):
        at = 0
        while True:
            predicate, (name, *modes), operands = code[at]
            self.active = np.ones(len(self.thread), bool) if predicate is None else self.holds(predicate)
            at += 1
            if name in ("bra", "ret"):
                assert self.active.all() or not self.active.any(), "the threads diverge"
                if self.active[0] and name == "ret":
                    return
                at = labels[operands[0]] if self.active[0] else at
            elif name in ARITHMETIC:
                self.arithmetic(name, modes, *operands)
            elif name not in IDLE:
                getattr(self, f"do_{name}")(modes, *operands)

    def holds(self, predicate):
        return (self.get(predicate.lstrip("!"), U8) != 0) != predicate.startswith("!")

    def get(self, operand, dtype):
        if "_param_" in operand:  # A parameter's number stands for its address.
            operand = operand.rpartition("_")[2]
        if operand[0] == "%" or operand in self.registers:
            bits = self.registers.get(operand, np.full(len(self.thread), 2**64 - 1, np.uint64))
        else:
            number = 0 if operand == "global_smem" else int(re.sub("^0f", "0x", operand).rstrip("U"), 0)
            bits = np.full(len(self.thread), number % 2**64, np.uint64)
        return bits.astype(f"u{dtype.itemsize}").view(dtype)

    def put(self, register, values):
        bits = (values if values.dtype.kind in "iub" else values.view(f"u{values.itemsize}")).astype(
            np.uint64
        )
        self.registers[register] = np.where(self.active, bits, self.registers.get(register, 0))

    def packed(self, registers, dtype):
        """[threads, elements] of 32-bit registers."""
        return np.stack([self.get(register, U32) for register in registers], 1).view(dtype)

    def arithmetic(self, name, modes, result, *sources):
        dtype = TYPES[modes[-1].removesuffix("x2")]
        if modes[-1].endswith("x2"):
            values = ARITHMETIC[name](*(self.packed([source], dtype).astype(float) for source in sources))
            return self.put(result, values.astype(dtype).view(U32)[:, 0])
        wide = np.dtype(float) if dtype.kind not in "iu" else dtype
        if "wide" in modes or "hi" in modes:
            wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
        values = [self.get(source, dtype).astype(wide) for source in sources]
        if "wide" in modes:
            values[2:], dtype = [self.get(source, wide) for source in sources[2:]], wide
        answer = ARITHMETIC[name](*values)
        self.put(result, (answer >> 8 * dtype.itemsize if "hi" in modes else answer).astype(dtype))

    def do_not(self, modes, result, source):
        self.put(result, ~self.holds(source) if modes == ["pred"] else ~self.get(source, TYPES[modes[0]]))

    def do_mov(self, modes, result, source):
        dtype = TYPES[modes[0]]
        if modes == ["pred"]:
            self.put(result, self.holds(source))
        elif isinstance(result, list):
            parts = self.get(source, dtype)[:, None].view(f"u{dtype.itemsize // len(result)}")
            for register, part in zip(result, parts.T, strict=True):
                self.put(register, part)
        elif isinstance(source, list):
            part = np.dtype(f"u{dtype.itemsize // len(source)}")
            self.put(result, np.stack([self.get(each, part) for each in source], 1).view(dtype)[:, 0])
        else:
            self.put(result, self.get(source, dtype))

    def do_cvt(self, modes, result, *sources):
        to, of = (TYPES[mode.removesuffix("x2")] for mode in modes[-2:])
        if modes[-1].endswith("x2"):
            values = self.packed(sources, of)[:, :2]
        else:
            values = np.stack([self.get(source, of) for source in reversed(sources)], 1)
        values = (values if to.kind in "iu" else values.astype(float)).astype(to, order="C")
        self.put(result, (values.view(U32) if modes[-2].endswith("x2") else values)[:, 0])

    def do_setp(self, modes, result, *sources):
        self.put(result, COMPARISONS[modes[0]](*(self.get(source, TYPES[modes[1]]) for source in sources)))

    def do_selp(self, modes, result, first, second, predicate):
        self.put(
            result, np.where(self.holds(predicate), *(self.get(s, TYPES[modes[0]]) for s in (first, second)))
        )

    def do_shl(self, modes, result, source, count):
        self.put(result, self.get(source, TYPES[modes[0]]).astype(np.uint64) << self.get(count, U32))

    def do_shr(self, modes, result, source, count):
        values = self.get(source, TYPES[modes[0]])
        self.put(result, values >> np.minimum(self.get(count, U32), 64).astype(values.dtype))

    def do_bfe(self, modes, result, source, start, length):
        values, start, length = self.get(source, TYPES[modes[0]]), int(start), int(length)
        self.put(result, values << 8 * values.itemsize - start - length >> 8 * values.itemsize - length)

    def bits(self, name, result, sources, *constants):
        self.put(result, INSTRUCTIONS[name](*(self.get(source, U32) for source in sources), *constants))

    def do_lop3(self, modes, result, *sources):
        self.bits("lop3.b32", result, sources[:3], int(sources[3], 0))

    def do_prmt(self, modes, result, *sources):
        self.bits(".".join(["prmt", *modes]), result, sources)

    def do_shf(self, modes, result, *sources):
        self.bits(".".join(["shf", *modes]), result, sources)

    def do_shfl(self, modes, result, source, other, bound, members):
        assert bound == ("0" if modes[1] == "up" else "31")
        lane, other = self.thread % 32, self.get(other, U32).astype(int) % 32
        lanes = {"bfly": lane ^ other, "idx": other, "up": np.where(lane < other, lane, lane - other)}[
            modes[1]
        ]
        self.put(result, self.get(source, U32)[self.thread - lane + lanes])

    def do_redux(self, modes, result, source, members):
        self.put(
            result,
            ARITHMETIC[modes[1]].reduce(self.get(source, TYPES[modes[2]]).reshape(-1, 32), 1).repeat(32),
        )

    def places(self, address, space, size, active):
        """For each array that is reached: it, the threads that reach it, and their bytes."""
        base, *offsets = address.strip("[]").split("+")
        addresses = self.get(base, TYPES["u32" if space == "shared" else "u64"]).astype(int) + sum(
            map(int, offsets)
        )
        addresses %= 2**32 if space == "shared" else 2**62
        assert not (addresses[active] % size).any(), "an access is not aligned"
        for number in np.unique(addresses[active] >> APART):
            chosen = active & (addresses >> APART == number)
            array = self.shared if space == "shared" else self.memory[number]
            yield array, chosen, addresses[chosen, None] % 2**APART + np.arange(size)

    def read(self, address, space, size, active):
        loaded = np.zeros((len(self.thread), size), U8)
        for array, chosen, at in self.places(address, space, size, active):
            loaded[chosen] = array[at]
        return loaded

    def do_ld(self, modes, results, address):
        if modes[0] == "param":
            return self.put(results, self.get(address.strip("[]"), U32).astype(int) + 1 << APART)
        results, dtype = results if isinstance(results, list) else [results], TYPES[modes[-1]]
        loaded = self.read(address, modes[0], len(results) * dtype.itemsize, self.active).view(dtype)
        for register, values in zip(results, loaded.T, strict=True):
            self.put(register, values)

    def do_st(self, modes, address, sources):
        sources = sources if isinstance(sources, list) else [sources]
        stored = np.stack([self.get(source, TYPES[modes[-1]]) for source in sources], 1).view(U8)
        for array, chosen, at in self.places(address, modes[0], stored.shape[1], self.active):
            array[at] = stored[chosen]

    def synchronize(self, kind, modes, left=None):
        groups = self.pending[kind]
        if "commit_group" in modes:
            groups.append([])
        while "wait_group" in modes and len(groups) - 1 > int(left):
            for finish in groups.pop(0):
                finish()

    def do_cp(self, modes, *operands):
        if "global" not in modes:
            return self.synchronize("cp", modes, *operands)
        destination, source, size, taken = *operands[:2], int(operands[2], 0), self.get(operands[-1], U32)
        assert np.isin(taken, [0, size]).all()
        loaded = self.read(source, "global", size, self.active & (taken > 0))
        for _, chosen, at in self.places(destination, "shared", size, self.active):
            self.shared[at] = 255  # NaN, until it is waited for.
            self.pending["cp"][-1].append(lambda at=at, values=loaded[chosen]: self.shared.put(at, values))

    def matrix_bytes(self, modes, address, count):
        """[threads, count, 4]: the shared bytes of each thread's part of `count` 8x8 matrices."""
        ((_, _, at),) = self.places(address, "shared", 16, self.thread % 32 < 8 * count)
        at = at.reshape(-1, count, 8, 8, 2)
        at = at.swapaxes(2, 3) if "trans" in modes else at
        return at.reshape(-1, count, 32, 4).swapaxes(1, 2).reshape(-1, count, 4)

    def do_ldmatrix(self, modes, results, address):
        loaded = np.ascontiguousarray(self.shared[self.matrix_bytes(modes, address, len(results))]).view(U32)
        for register, values in zip(results, loaded[..., 0].T, strict=True):
            self.put(register, values)

    def do_stmatrix(self, modes, address, sources):
        at = self.matrix_bytes(modes, address, len(sources))
        self.shared[at] = self.packed(sources, U8).reshape(at.shape)

    def left_operand(self, registers, dtype):
        """[warps, 16, K]. A lane is (row, place along K), and a register (half of K, half of the rows)."""
        values = self.packed(registers, dtype).astype(float).reshape(len(self.thread) // 32, 8, 4, 2, 2, -1)
        return values.transpose(0, 4, 1, 3, 2, 5).reshape(len(values), 16, -1)

    def accumulate(self, results, products, earlier, dtype):
        added = products[:, *fragment(len(results) // 4)].reshape(len(self.thread), -1)
        for register, values in zip(results, (added + earlier).astype(dtype).T, strict=True):
            self.put(register, values)

    def do_mma(self, modes, results, left, right, sums):
        dtype, factors = TYPES[modes[-1]], TYPES[modes[-2]]
        columns = self.packed(right, factors).astype(float).reshape(len(self.thread) // 32, 8, 4, 2, -1)
        columns = columns.transpose(0, 3, 2, 4, 1).reshape(len(columns), -1, 8)
        self.accumulate(results, self.left_operand(left, factors) @ columns, self.packed(sums, dtype), dtype)

    def described(self, register, rows, dtype, transposed):
        """[warp groups, rows, K]: the operand that a descriptor finds in shared memory."""
        descriptor = self.get(register, TYPES["u64"])[::128, None, None]
        start, leading, stride = ((descriptor >> shift & 0x3FFF).astype(int) << 4 for shift in (0, 16, 32))
        width = (16, 128, 64, 32)[descriptor.flat[0] >> 62]
        row, byte = np.arange(rows)[:, None], np.arange(32)
        if transposed:
            assert width > 16
            at = (
                2 * row // width * leading
                + 2 * row % width
                + byte % 2
                + byte // 2 % 8 * width
                + byte // 16 * stride
            )
        else:
            at = (
                row // 8 * stride
                + row % 8 * width
                + (byte if width > 16 else byte // 16 * leading + byte % 16)
            )
        at = start + at ^ (start + at >> 7 & width // 16 - 1) << 4
        seen = self.shared[at]

        def finish():
            assert np.array_equal(self.shared[at], seen), "an operand changed while it was in use"

        self.pending["wgmma"][-1].append(finish)
        return np.ascontiguousarray(seen).view(dtype).astype(float)

    def do_wgmma(self, modes, *operands):
        if modes[0] != "mma_async":
            return self.synchronize("wgmma", modes, *operands)
        (results, left, right, keeps, *flags), dtype, factors = operands, TYPES[modes[-3]], TYPES[modes[-1]]
        assert flags[:2] in ([], ["1", "1"])
        *_, left_transposed, right_transposed = False, False, *(flag == "1" for flag in flags[2:])
        if isinstance(left, list):
            rows = self.left_operand(left, factors)
        else:
            rows = self.described(left, 64, factors, left_transposed).reshape(len(self.thread) // 32, 16, -1)
        columns = (
            self.described(right, 2 * len(results), factors, right_transposed).repeat(4, 0).swapaxes(1, 2)
        )
        earlier = np.where(self.holds(keeps)[:, None], self.packed(results, dtype), 0)
        self.accumulate(results, rows @ columns, earlier, dtype)


def run(variant, one):
    """Stands in for `launch.run`. As IREE does, it passes a pointer for each array, in order."""
    ptx, leaves = launch.compiled(variant, one), jax.tree.leaves(one.arguments)
    program = parse(ptx.text)
    memory = {
        number: np.full(leaf.nbytes, 255, U8)
        if isinstance(leaf, Tensor)
        else np.frombuffer(np.asarray(leaf).tobytes(), U8)
        for number, leaf in enumerate(leaves, 1)
    }
    with np.errstate(all="ignore"):
        for place in itertools.product(*map(range, one.grid)):
            specials = {f"%ctaid.{axis}": at for axis, at in zip("xyz", place, strict=True)}
            specials |= {f"%nctaid.{axis}": count for axis, count in zip("xyz", one.grid, strict=True)}
            Workgroup(memory, 32 * one.warps, ptx.shared_bytes, specials).run(*program)
    pairs = zip(leaves, memory.values(), strict=True)
    return [data.view(leaf.dtype).reshape(leaf.shape) for leaf, data in pairs if isinstance(leaf, Tensor)]
