"""What a bundle's `manifest.json` says."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from quiree.runtime.guards import Limits
from quiree.runtime.samples import Sample
from quiree.runtime.trees import Record, Tensor, Tree, records_and_tensors, tensors

FORMAT = 1

Count = Annotated[int, msgspec.Meta(ge=1)]


class Parameter(Struct, frozen=True):
    name: str
    tree: Tree
    donated: bool = False
    # Its arrays' first axis counts tokens. `tree` shows it at the largest bucket.
    rows: bool = False


class Guard(Struct, frozen=True):
    """A function of `runtime.guards`, and the leaves of the arguments that it reads."""

    check: str
    leaves: tuple[int, ...]
    limits: Limits


class Signature(Struct, frozen=True):
    parameters: tuple[Parameter, ...]
    result: Tree
    # The row counts that were compiled, ascending. None were where shapes are exact.
    buckets: tuple[Count, ...] = ()
    guards: tuple[Guard, ...] = ()
    # Leaves of the result that are leaves of the arguments, updated in place.
    aliases: dict[int, int] = {}

    def parts(self) -> Iterator[tuple[Parameter, str, Record | Tensor]]:
        """Each array and whole quantized record of the arguments, with its parameter and its name."""
        for parameter in self.parameters:
            for name, part in records_and_tensors(parameter.tree, parameter.name):
                yield parameter, name, part

    def leaves(self) -> list[tuple[Parameter, Tensor]]:
        """In the order in which guards and aliases number them."""
        return [(parameter, tensor) for parameter in self.parameters for tensor in tensors(parameter.tree)]

    def symbols(self, program: str) -> list[str]:
        """The names of the program's functions in a VMFB, one for each bucket."""
        return [f"{program}_{bucket}" for bucket in self.buckets] or [program]


class Stored(Struct, frozen=True, tag="stored"):
    """A tensor in the bundle's file of check data."""

    name: str


class Expected(Struct, frozen=True):
    name: str
    tier: float | None
    may_differ: int = 0
    # Only one element in so many is stored: of each row where there are buckets, or else of the whole.
    every: Count = 1


class Check(Struct, frozen=True):
    """Leaves of the arguments and of the right result. With buckets, their rows repeat to any count."""

    inputs: tuple[Sample | Stored, ...]
    outputs: tuple[Expected, ...]


class Work(Struct, frozen=True):
    """The least that a call must move, and twice its multiply-adds."""

    bytes: int
    flops: int = 0
    # What it multiplies: a dtype's name, or "affine" or "affine-int8" for codes times activations.
    arithmetic: str | None = None


class Origin(Struct, frozen=True):
    """The op that an entry is one call of, and the work of its check case in each bucket."""

    op: str
    options: dict[str, Any]
    work: tuple[Work, ...]


class Entry(Struct, frozen=True):
    """A callable name. Entries that differ only in their weights share a program."""

    program: str
    check: Check | None = None
    # The last parameters, which the bundle supplies: their leaves, by name in its file of weights.
    bound: tuple[tuple[str, ...], ...] = ()
    origin: Origin | None = None


class Choice(Struct, frozen=True):
    """How one op is computed: by `kernels`, or with none, by its portable form for the `note`'s reason."""

    op: str
    kernels: tuple[str, ...]
    note: str = ""


class Packer(Struct, frozen=True):
    """The function of a VMFB that puts weights of one type into the build's layout."""

    symbol: str
    weight: Record
    packed: Tensor


class Build(Struct, frozen=True):
    """One VMFB, for one variant of a target."""

    variant: str
    requires: tuple[str, ...]
    file: str
    choices: dict[str, tuple[Choice, ...]]
    layout: str | None = None
    packers: tuple[Packer, ...] = ()
    # For a TPU, the file of each function's `jax.export` artifact. The VMFB then emulates them on the CPU.
    exports: dict[str, str] = {}

    @property
    def target(self) -> str:
        return self.variant.partition(":")[0]


class ChatTemplate(Struct, frozen=True):
    source: str
    special_tokens: dict[str, str]


class ModelCheck(Struct, frozen=True):
    """One sequence, and the NMSE that each layer's output and the logits must stay below."""

    tokens: tuple[int, ...]
    layer_tiers: tuple[float, ...]
    logits_tier: float


class ModelInfo(Struct, frozen=True):
    """Describes a bundle whose entries are a whole decoder: `step`, `head` and `layers`."""

    model_type: str
    vocabulary: Count
    context: Count
    sequences: Count
    pages: Count
    page_size: Count
    end_tokens: tuple[int, ...]
    chat: ChatTemplate | None
    check: ModelCheck


class Manifest(Struct, frozen=True):
    format: int
    iree: str
    programs: dict[str, Signature]
    entries: dict[str, Entry]
    # Within a target, the fastest variant comes first.
    builds: tuple[Build, ...]
    model: ModelInfo | None = None
    # Each file's SHA-256.
    files: dict[str, str] = {}
    # Random weights, which are made on loading, by the names that entries are bound to.
    drawn: dict[str, Sample] = {}


def symbol_from(text: str) -> str:
    """A name that is safe in MLIR and in a path, made from a user's."""
    plain = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:80]
    return plain if plain[:1].isalpha() else f"f{plain}"
