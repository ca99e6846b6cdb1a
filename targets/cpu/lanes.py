"""Moves values between the lanes of a CPU's vectors."""

from quiree.runtime.dtypes import BOOL
from quiree.targets import builder as b


def any_lane(flags: b.Value) -> b.Value:
    return b.intrinsic(f"llvm.vector.reduce.or.v{flags.lanes}i1", [flags], BOOL, 1)


def _exchange(first: b.Value, second: b.Value, distance: int) -> tuple[b.Value, b.Value]:
    """A round of a transposition, in shuffles that are one instruction each.

    Two rounds part the even lanes from the odd within each four. Later ones swap runs of `distance`.
    """
    lanes = range(first.lanes)
    if distance < 4:
        lower, distance = [lane // 4 * 4 + lane % 2 * 2 + lane // 2 % 2 * len(lanes) for lane in lanes], 1
    else:
        lower = [lane + len(lanes) - distance if lane & distance else lane for lane in lanes]
    return first.shuffle(lower, second), first.shuffle([lane + distance for lane in lower], second)


def transposed(vectors: list[b.Value]) -> list[b.Value]:
    vectors, distance = list(vectors), 1
    while distance < len(vectors):
        for at in (at for at in range(len(vectors)) if not at & distance):
            vectors[at], vectors[at + distance] = _exchange(vectors[at], vectors[at + distance], distance)
        distance *= 2
    return vectors


def folded(vectors: list[b.Value], distance: int = 1) -> b.Value:
    """Sums across lanes, of several vectors at once. With one for each lane, lane n is the sum of the nth.

    Fewer can be folded first, and their results later, with `distance` as the count that each stands for.
    """
    if len(vectors) == 1:
        return vectors[0]
    halves = [_exchange(vectors[at], vectors[at + 1], distance) for at in range(0, len(vectors), 2)]
    return folded([lower + upper for lower, upper in halves], 2 * distance)
