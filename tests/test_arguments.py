"""Values that stand for arrays: Python's numbers, and weights that were put."""

import numpy as np
import pytest

import quiree
from checkpoints import FIXTURES
from quiree.runtime.arguments import accept
from quiree.runtime.arrays import PackedWeight
from quiree.runtime.devices import open_device
from quiree.runtime.trees import Tensor


@pytest.mark.parametrize("element", ["int8", "int16", "int32", "uint8", "uint16", "uint32"])
def test_a_python_integer_suits_any_integer_scalar_that_holds_it(element):
    def given(value):
        return accept(value, "seed", Tensor((), element), None, open_device("cpu"))

    least, most = np.iinfo(element).min, np.iinfo(element).max
    assert [(given(value).dtype.name, given(value).item()) for value in (least, most)] == [
        (element, least),
        (element, most),
    ]
    for value in (least - 1, most + 1):
        with pytest.raises(quiree.ArgumentError, match=f"seed is {value}, which does not fit an? {element}"):
            given(value)


def test_a_weight_that_was_repacked_for_another_variant_is_not_put():
    try:
        module = quiree.load(FIXTURES / "bundle-1", target="cpu")
    except (quiree.BundleError, quiree.TargetError) as error:
        pytest.skip(str(error))
    own = module.put(
        quiree.open_checkpoint(FIXTURES / "checkpoint-1").affine("model.layers.0.self_attn.k_proj")
    )
    assert module.put(own) is own
    with pytest.raises(quiree.ArgumentError, match="put the weight that it came from"):
        module.put(PackedWeight.of(own.record, "another", own.data))
