"""Element types, by their usual names."""

import re
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quiree.runtime.errors import unknown_name

DType = np.dtype[Any]
HostArray = NDArray[Any]

BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
FP8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)

FLOATS = (BF16, F16, F32)

SHORT_NAMES = {
    BF16: "bf16", F16: "f16", F32: "f32", FP8: "fp8", BOOL: "bool",
    I8: "int8", I16: "int16", I32: "int32", U8: "uint8", U16: "uint16", U32: "uint32",
}  # fmt: skip

_SPELLINGS = (
    {dtype.name: dtype for dtype in SHORT_NAMES}
    | {name: dtype for dtype, name in SHORT_NAMES.items()}
    | {"fp16": F16, "half": F16, "fp32": F32}
    | dict.fromkeys(("e4m3", "e4m3fn", "fp8_e4m3", "f8_e4m3", "f8e4m3fn"), FP8)
    | {"i8": I8, "i16": I16, "i32": I32, "u8": U8, "u16": U16, "u32": U32}
)


def usual_spelling(text: str) -> str:
    """A dtype's short name, from any of its spellings. Other names come back in lower case."""
    name = re.sub(r"^(torch|jnp|np)\.", "", text.strip().lower())
    return SHORT_NAMES[_SPELLINGS[name]] if name in _SPELLINGS else name


def parse_dtype(dtype: object) -> DType:
    """Takes a name in any usual spelling, or a NumPy, JAX or PyTorch dtype."""
    name = getattr(dtype, "__name__", None) or str(dtype)
    found = _SPELLINGS.get(name if name in _SPELLINGS else usual_spelling(name))
    if found is None:
        raise unknown_name("dtype", name, SHORT_NAMES.values())
    return found


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in (BF16, FP8)
