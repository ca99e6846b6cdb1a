"""What `quiree bench` knows of a checkpoint's projection."""

from collections.abc import Mapping
from typing import Any

import msgspec

from quiree.compiler.origins import origin_of
from quiree.ops.op import Example, Op
from quiree.runtime.manifest import Origin, Signature


def projection_origin(
    op: Op, options: dict[str, Any], arguments: Mapping[str, Any], signature: Signature
) -> Origin:
    """With a bias or an index, its arguments are not the op's. It is then named so that no peer takes it."""
    factors = tuple(parameter for parameter in signature.parameters if parameter.name in ("x", "weight"))
    example = Example({parameter.name: arguments[parameter.name] for parameter in factors}, options)
    origin = origin_of(op, example, msgspec.structs.replace(signature, parameters=factors))
    others = [name for name in arguments if name not in example.arrays]
    return msgspec.structs.replace(origin, op=" + ".join([op.name, *others]))
