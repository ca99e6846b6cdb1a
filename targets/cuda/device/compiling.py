"""Runs Triton's compiler as far as PTX, with no GPU. The driver assembles it on the deployed machine."""

import importlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from quiree.runtime.dtypes import BF16, F16, F32, FP8, I8, I32, U8, U32, DType
from quiree.runtime.trees import Tensor
from quiree.targets.cuda.variant import FP8_CAPABILITY

_NAMES = {BF16: "bf16", F16: "fp16", F32: "fp32", FP8: "fp8e4nv", I8: "i8", U8: "u8", I32: "i32", U32: "u32"}


def kernel_named(path: str) -> Any:
    module, name = path.split(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def pointer_name(dtype: DType, capability: int) -> str:
    return f"*{_NAMES[U8 if dtype == FP8 and capability < FP8_CAPABILITY else dtype]}"


def with_triton_dtypes(constants: Any) -> Any:
    dtypes = {name: value for name, value in constants._asdict().items() if isinstance(value, np.dtype)}
    return constants._replace(**{name: tl.str_to_ty(_NAMES[dtype], None) for name, dtype in dtypes.items()})


def _like(group: Any, items: Iterable[Any]) -> Any:
    return getattr(group, "_make", tuple)(items)


def _constant(value: Any) -> Any:
    return _like(value, map(_constant, value)) if isinstance(value, tuple) else tl.constexpr(value)


def _types(argument: Any, capability: int) -> Any:
    if argument is None or isinstance(argument, Tensor):
        return "constexpr" if argument is None else pointer_name(argument.dtype, capability)
    return _like(argument, (_types(item, capability) for item in argument))


def _leaves(argument: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(argument, tuple):
        for at, item in enumerate(argument):
            yield from _leaves(item, (*path, at))
    else:
        yield path, argument


def compile_to_ptx(
    kernel: str, arguments: tuple[Any, ...], constants: Any, capability: int, options: dict[str, Any]
) -> tuple[str, int]:
    """The PTX, and its bytes of shared memory.

    `triton.compile` would also hash all of Triton and assemble the PTX, which takes as long again.
    """
    function, leaves = kernel_named(kernel), dict(_leaves(arguments))
    source = ASTSource(
        function,
        dict(zip(function.arg_names, (*_types(arguments, capability), "constexpr"), strict=True)),
        {path: None for path, leaf in leaves.items() if leaf is None}
        | {(len(arguments),): _constant(with_triton_dtypes(constants))},
        {path: [["tt.divisibility", 16]] for path, leaf in leaves.items() if leaf is not None},
    )
    target = GPUTarget("cuda", capability, 32)
    backend, context, stages, metadata = (
        make_backend(target),
        ir.context(),
        dict[str, Any](),
        dict[str, Any](),
    )
    parsed = backend.parse_options(options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, parsed, source.language)
    with knobs.compilation.scope():
        # Line numbers would carry this machine's paths into the bundle.
        knobs.compilation.disable_line_info = True
        code = source.make_ir(
            target, parsed, backend.get_codegen_implementation(parsed), backend.get_module_map(), context
        )
        for stage in ("ttir", "ttgir", "llir", "ptx"):
            code = stages[stage](code, metadata)
    # The launch passes nothing for the two pointers to scratch memory that end the parameters.
    assert metadata["global_scratch_size"] == metadata["profile_scratch_size"] == 0
    assert len(re.findall(r"^\s*\.param ", code, re.MULTILINE)) == sum(map(bool, leaves.values())) + 2
    return re.sub(r"\s*//.*", "", code), metadata["shared"]
