"""Records which op an entry calls, and the work of its check case, for `quiree bench`."""

from typing import Any

import msgspec

from quiree.ops.op import Example, Op
from quiree.runtime import trees
from quiree.runtime.cases import with_rows
from quiree.runtime.dtypes import I32
from quiree.runtime.manifest import Origin, Signature, Work
from quiree.runtime.trees import Tensor


def origin_of(op: Op, example: Example, signature: Signature) -> Origin:
    def operand(value: Any, tree: trees.Tree, rows: int | None) -> Any:
        if isinstance(tree, Tensor) and tree.dtype == I32:
            return with_rows(value, rows)
        return trees.build(tree, lambda tensor: tensor.with_rows(rows) if rows else tensor)

    def work_in(bucket: int | None) -> Work:
        pairs = zip(example.arrays.values(), signature.parameters, strict=True)
        work = op.work(
            *(operand(value, p.tree, bucket if p.rows else None) for value, p in pairs), **example.options
        )
        new = [t for at, t in enumerate(trees.tensors(signature.result)) if at not in signature.aliases]
        written = sum((tensor.with_rows(bucket) if bucket else tensor).nbytes for tensor in new)
        return msgspec.structs.replace(work, bytes=work.bytes + written)

    options = msgspec.to_builtins(example.options, enc_hook=str)
    return Origin(op.name, options, tuple(map(work_in, signature.buckets or (None,))))
