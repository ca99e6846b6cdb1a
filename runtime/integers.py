"""Rounds sizes up."""


def ceil_div(top: int, bottom: int) -> int:
    return -(-top // bottom)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def next_power_of_two(least: int) -> int:
    """The smallest that is not below `least`, which is positive."""
    return 1 << (least - 1).bit_length()
