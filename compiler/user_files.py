"""A function in a user's Python file, with the arguments to compile it for."""

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import jax

from quiree.compiler.entries import Source, from_function, parse_buckets, parse_list
from quiree.runtime.dtypes import U32, parse_dtype
from quiree.runtime.errors import ArgumentError, about, unknown_name
from quiree.runtime.quantized import AffineWeight, check_affine_format

_EXAMPLE = "quiree_example"
_SHAPES = "bf16[16,576] for an array, or q4g64.bf16[1536,576] for an affine weight"

_users_folders: set[str] = set()


def example(*arguments: Any, **options: Any) -> Callable[[Any], Any]:
    """Gives `quiree compile file.py:function` the arguments and options that `quiree.compile` would take."""

    def mark(function: Any) -> Any:
        setattr(function, _EXAMPLE, (arguments, options))
        return function

    return mark


def from_file(path: Path, attribute: str, parameters: Mapping[str, Any], name: str | None = None) -> Source:
    """`parameters` has shapes by argument name, and `buckets`, `rows` or `donate`, over any example."""
    function = _load(path, attribute)
    arguments, marked = getattr(function, _EXAMPLE, ((), {}))
    positional = [
        p for p in inspect.signature(function).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    names, options = [parameter.name for parameter in positional], dict(marked)
    values = dict(enumerate(arguments))
    with about(attribute):
        for key in options:
            if key not in ("buckets", "rows", "donate"):
                raise unknown_name("option of quiree.example", key, ["buckets", "rows", "donate"])
        for key, value in parameters.items():
            if key in names:
                with about(key):
                    values[names.index(key)] = _parse_shape(value)
            elif key == "buckets":
                options[key] = parse_buckets(value)
            elif key in ("rows", "donate"):
                options[key] = [_position(names, item) for item in parse_list(value)]
            else:
                raise unknown_name("parameter", key, [*names, "buckets", "rows", "donate"])
        needed = max([len([p for p in positional if p.default is p.empty]), *(at + 1 for at in values)])
        missing = [names[at] for at in range(needed) if at not in values]
        if missing:
            raise ArgumentError(
                f"no shape was given for {', '.join(missing)}. Add NAME=SHAPE, with {_SHAPES}; "
                "or put @quiree.example(...) on the function"
            )
    return from_function(function, [values[at] for at in range(needed)], name=name or attribute, **options)


def _position(names: list[str], name: Any) -> int:
    if name not in names:
        raise unknown_name("argument", name, names)
    return names.index(name)


def _parse_shape(text: Any) -> Any:
    parts = re.fullmatch(
        r"(?:q(\d)g(\d{1,3})\.)?(\w+)\[((?:\d{1,12},)*\d{0,12})\]", "".join(str(text).lower().split())
    )
    if parts is None:
        raise ArgumentError(f"{text!r} is not a shape; write {_SHAPES}")
    dtype, shape = parse_dtype(parts[3]), tuple(int(size) for size in parts[4].split(",") if size)
    if parts[1] is None:
        return jax.ShapeDtypeStruct(shape, dtype)
    bits, group_size, (*rows, k) = int(parts[1]), int(parts[2]), shape or (0,)
    check_affine_format(bits, group_size, k)
    terms = jax.ShapeDtypeStruct((*rows, k // group_size), dtype)
    return AffineWeight(
        jax.ShapeDtypeStruct((*rows, k * bits // 32), U32), terms, terms, bits=bits, group_size=group_size
    )


def _import_from(folder: str) -> None:
    """Forgets the modules of earlier entries' folders that would hide this one's of the same name."""
    earlier = _users_folders - {folder}

    def hides(name: str) -> bool:
        loaded = getattr(sys.modules.get(name), "__spec__", None)
        found = (PathFinder.find_spec(name, [other]) for other in earlier)
        is_a_users = any(spec and loaded and spec.origin == loaded.origin for spec in found)
        return is_a_users and PathFinder.find_spec(name, [folder]) is not None

    hiding = set(filter(hides, {name.partition(".")[0] for name in sys.modules}))
    for name in [name for name in sys.modules if name.partition(".")[0] in hiding]:
        del sys.modules[name]
    _users_folders.add(folder)
    sys.path.insert(0, folder)


def _load(path: Path, attribute: str) -> Callable[..., Any]:
    """Runs the file as an import would, with its folder on the path."""
    spec = importlib.util.spec_from_file_location(f"quiree_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ArgumentError(f"there is no file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _import_from(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == spec.origin
        ]
        where = f", line {lines[-1]}" if lines else ""
        raise ArgumentError(f"{path}{where}: {type(error).__name__}: {error}") from error
    functions: dict[str, Callable[..., Any]] = {
        name: value
        for name, value in vars(module).items()
        if callable(value) and not inspect.isbuiltin(value)
    }
    if attribute not in functions:
        with about(path):
            raise unknown_name("function", attribute, functions)
    return functions[attribute]
