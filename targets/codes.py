"""Reads affine weights' codes out of 32-bit words, for every target's kernels."""

from collections.abc import Sequence

from quiree.targets.builder import Value


def code_at(
    words: Sequence[Value], index: int, bits: int, *, unit: int = 32, spacing: int = 32, skip: int = 0
) -> Value:
    """Code number `index` of a little-endian stream that takes `unit` bits from each of `words`.

    The stream starts `skip` bits into each word. Other streams may lie every `spacing` bits above
    it, and their codes then come out at the same spacing.
    """
    word, start = divmod(index * bits, unit)
    taken = min(bits, unit - start)

    def field(source: Value, position: int, width: int, destination: int) -> Value:
        moved = (
            source >> position - destination if position >= destination else source << destination - position
        )
        if position + width == 32 and spacing == 32 and not destination:
            return moved
        return moved & sum((2**width - 1) << destination + stream for stream in range(0, 32, spacing))

    code = field(words[word], skip + start, taken, 0)
    return code if taken == bits else code | field(words[word + 1], skip, bits - taken, taken)
