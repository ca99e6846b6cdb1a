"""Judges a result as parity does."""

import numpy as np

from quiree.runtime.compare import Answer, compare


def assert_close(result, expected):
    result = np.asarray(result)
    verdict = compare(Answer.of(expected, result.dtype), result)
    assert verdict.problem is None, verdict
