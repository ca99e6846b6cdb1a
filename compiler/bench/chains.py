"""An op called several times in a row, so that its kernels' time can be told from the cost of a call."""

import dataclasses
import functools
from typing import Any

import jax
import msgspec

from quiree.compiler.entries import Source
from quiree.compiler.tracing import trace
from quiree.ops.op import OPS
from quiree.runtime import trees
from quiree.runtime.bench.suites import chain_name
from quiree.runtime.bench.trials import size_of
from quiree.targets.variant import Variant

_FEWEST_LINKS, _MOST_LINKS = 3, 9
_CHAIN_BYTES = 2 << 30


def one_at_a_time(variant: Variant) -> Variant:
    """IREE then puts a barrier after each dispatch, as if every link needed the one before."""
    return dataclasses.replace(variant, flags=(*variant.flags, "--iree-stream-partitioning-favor=debug"))


def chain_sources(source: Source) -> list[Source]:
    """A short chain and a long one for each bucket. An entry that is not one op has none."""
    if source.origin is None or source.origin.op not in OPS:
        return []
    buckets = source.program.signature.buckets or (None,)
    return [_chain(source, tokens, long) for tokens in buckets for long in (False, True)]


def _chain(source: Source, tokens: int | None, long: bool) -> Source:
    assert source.origin is not None
    op, options, signature = OPS[source.origin.op], source.origin.options, source.program.signature

    def shapes(tree: trees.Tree, rows: bool) -> Any:
        return trees.build(tree, lambda tensor: tensor.with_rows(tokens) if rows and tokens else tensor)

    one = [shapes(parameter.tree, parameter.rows) for parameter in signature.parameters]
    fitting = _CHAIN_BYTES // size_of([one, shapes(signature.result, True)])
    links = min(max(fitting, _FEWEST_LINKS), _MOST_LINKS) if long else 1

    link = jax.jit(functools.partial(op.function, **options))  # It is traced once.

    def chain(*values: Any) -> Any:
        return [link(*values[at : at + len(one)]) for at in range(0, len(values), len(one))]

    name, parameters = chain_name(source.name, tokens, long), list(enumerate(signature.parameters * links))
    program = trace(
        name,
        chain,
        {f"value{at}": value for at, value in enumerate(one * links)},
        donate=[at for at, parameter in parameters if parameter.donated],
        buckets=[tokens] if tokens else [],
        rows=[at for at, parameter in parameters if parameter.rows],
    )
    # Guards run on the host, and the case itself has passed them.
    unguarded = msgspec.structs.replace(program.signature, guards=())
    return Source(name, dataclasses.replace(source.program, signature=unguarded, texts=program.texts), None)
