"""Vulkan's cooperative matrices: small matrices that a subgroup's threads hold and multiply together."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from iree.compiler import ir

from quiree.runtime.dtypes import F16, F32, I8, I32, DType
from quiree.targets.builder.emit import emit, emit_constant, ir_type
from quiree.targets.builder.grid import thread
from quiree.targets.builder.memory import Buffer, scratch
from quiree.targets.builder.values import Index, Value

# Threads access the scratch for matrices this many 32-bit words at a time.
QUAD = 4


class Place(NamedTuple):
    """A matrix in scratch. Its rows start `pitch` words apart, from word `at`."""

    scratch: Buffer
    at: Index
    pitch: int


@dataclass(frozen=True)
class MatrixUnit:
    """Multiplies matrices of `side` rows. All of a subgroup's threads must call a method together.

    Sums are f32, of f16 products, or int32, of int8 products.
    """

    subgroup_size: int
    side: int
    f16_depth: int
    int8_depth: int

    @property
    def requires(self) -> tuple[str, ...]:
        """As `runtime.hardware` names them."""
        square = f"matrix{self.side}x{self.side}"
        return (
            "cooperativeMatrix",
            f"subgroup{self.subgroup_size}",
            f"{square}x{self.f16_depth}_f16",
            f"{square}x{self.int8_depth}_int8",
        )

    @property
    def required_subgroup_size(self) -> int | None:
        """What a kernel's grid must ask of the device."""
        return self.subgroup_size

    def words(self, sums: DType) -> int:
        """The length of a factor's row."""
        return self.f16_depth // 2 if sums == F32 else self.int8_depth // 4

    def scratch(self, words: int, sums: DType) -> Buffer:
        return scratch(words, I32, lanes=min(QUAD, self.words(sums)))

    def subgroup(self) -> Value:
        """This subgroup's number within its workgroup. IREE omits the capability that asking would need."""
        return thread() // self.subgroup_size

    def zeros(self, sums: DType) -> Value:
        matrix = _matrix_type(self.side, self.side, str(ir_type(sums)), "C")
        return Value([emit("gpu.subgroup_mma_constant_matrix", [emit_constant([0], sums)], matrix)], sums)

    def load(self, place: Place, sums: DType, role: Literal["left", "right"]) -> Value:
        element, depth = ("f16", self.f16_depth) if sums == F32 else ("si8", self.int8_depth)
        if role == "left":
            matrix, options = _matrix_type(self.side, depth, element, "A"), {}
        else:
            matrix, options = _matrix_type(depth, self.side, element, "B"), {"transpose": "unit"}
        address, pitch = _address(place)
        loaded = emit("gpu.subgroup_mma_load_matrix", address, matrix, leadDimension=pitch, **options)
        return Value([loaded], F16 if sums == F32 else I8)

    def multiply_add(self, left: Value, right: Value, sums: Value) -> Value:
        """`left @ right.T + sums`."""
        operands = [*left.parts, *right.parts, *sums.parts]
        return Value([emit("gpu.subgroup_mma_compute", operands, sums.parts[0].type)], sums.dtype)

    def store(self, place: Place, sums: Value) -> None:
        address, pitch = _address(place)
        emit("gpu.subgroup_mma_store_matrix", [*sums.parts, *address], leadDimension=pitch)


def _matrix_type(rows: int, columns: int, element: str, role: str) -> ir.Type:
    return ir.Type.parse(f'!gpu.mma_matrix<{rows}x{columns}x{element}, "{role}Op">')


def _address(place: Place) -> tuple[list[ir.Value], str]:
    unit_bytes, (address, *_) = place.scratch._units(place.at, QUAD)
    return address, f"{place.pitch * 4 // unit_bytes} : index"
