"""The contestants that need JAX: XLA as a peer on the CPU, and our own `jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.compiler.api import jit
from quiree.ops.op import OPS
from quiree.runtime import trees
from quiree.runtime.bench import formulas
from quiree.runtime.bench.formulas import Form, Forms
from quiree.runtime.bench.timing import Call, Contestant, rotating
from quiree.runtime.bench.trials import Sets, Trial
from quiree.runtime.calls import EntryPoint
from quiree.runtime.devices import Host
from quiree.runtime.dtypes import BF16, F32
from quiree.targets.catalog import first_that_runs

_COPIES = "split_qkv", "transpose_head_to_token", "embedding_lookup", "kv_cache_append", "kv_cache_update"


def jitted(trial: Trial, entry: EntryPoint, sets: Sets) -> Contestant | None:
    variant, device = first_that_runs(trial.variant)
    if trial.op not in OPS or variant.name != trial.variant or device is not trial.device:
        return None
    op = functools.partial(OPS[trial.op].function, **trial.options)
    function = jit(op, target=trial.variant, donate=trial.donated)
    call = rotating(functools.partial(function, *values) for values in sets)
    trial.check(call())
    return Contestant(call)


class Xla(formulas.Library):
    name, lib = "XLA", jnp
    silu = staticmethod(jax.nn.silu)
    cast = staticmethod(jnp.astype)
    dense = staticmethod(jnp.asarray)

    def forms(self, trial: Trial) -> Forms:
        if not isinstance(trial.device, Host) or trial.op not in OPS:
            return {}
        if trial.op in ("flash_attention", "ragged_paged_attention"):
            return {"": lambda: _attention(trial)}
        definition = functools.partial(OPS[trial.op].function, **trial.options)
        return super().forms(trial) or {"": lambda: Form(definition, trial.arguments)}

    def contestant(self, trial: Trial, form: Form) -> Contestant:
        # XLA widens all of a bf16 operand to copy a part of it, so a plain copy gets the bits as integers.
        floats = {leaf.dtype for leaf in trees.leaves(list(form.arguments)) if leaf.dtype.kind != "i"}
        as_bits = trial.op in _COPIES and floats == {BF16} and not trial.options.get("dtype")

        def put(leaf: Any) -> Any:
            return jnp.array(leaf.view(np.uint16) if as_bits and leaf.dtype == BF16 else leaf)

        function = jax.jit(form.function, donate_argnums=trial.donated)
        updates = sorted(trial.case.signature.aliases)
        written = jax.tree.structure([form.arguments[at] for at in trial.donated])

        def call_on(values: list[Any]) -> Call:
            def call() -> Any:
                result = jax.block_until_ready(function(*values))
                if updates:
                    leaves = jax.tree.leaves(result)
                    for at, value in zip(
                        trial.donated, jax.tree.unflatten(written, [leaves[n] for n in updates]), strict=True
                    ):
                        values[at] = value
                return result

            return call

        with jax.default_device(jax.devices("cpu")[0]):
            call = rotating(map(call_on, trial.sets(functools.partial(jax.tree.map, put), form.arguments)))
        results = [np.array(leaf) for leaf in jax.tree.leaves(call())]
        trial.check_peer([form.arrange(result.view(BF16) if as_bits else result) for result in results])
        return Contestant(call)

    def scatter(self, cache: Any, slots: Any, rows: Any) -> Any:
        return cache.at[slots].set(rows.view(cache.dtype), unique_indices=True)

    def rms_norm(self, x: Any, weight: Any, eps: float) -> Any:
        return OPS["rms_norm"].definition(x, weight, eps=eps)

    def kv_cache_append(self, cache_k: Any, cache_v: Any, new_k: Any, new_v: Any, start: int) -> Any:
        pairs = (cache_k, new_k), (cache_v, new_v)
        return [jax.lax.dynamic_update_slice_in_dim(cache, new, start, 1) for cache, new in pairs]


def _attention(trial: Trial) -> Form:
    arrays, scale, arrange = formulas.contiguous_attention(trial)

    def attend(q: Any, k: Any, v: Any) -> Any:
        (queries, dim), keys = q.shape[2:], k.shape[2]
        grouped = q.reshape(*k.shape[:2], -1, dim)
        scores = jnp.einsum("bhgd,bhcd->bhgc", grouped, k, preferred_element_type=F32) * (scale or dim**-0.5)
        if queries > 1:
            ends = jnp.arange(grouped.shape[2]) % queries + keys - queries
            scores = jnp.where(jnp.arange(keys) <= ends[:, None], scores, -jnp.inf)
        return jnp.einsum("bhgc,bhcd->bhgd", jax.nn.softmax(scores).astype(v.dtype), v)

    return Form(attend, arrays, arrange=arrange)
