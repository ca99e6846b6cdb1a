"""A decoder's rotary frequencies, with the scalings that stretch its context."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from quiree.runtime.checks import check_choice
from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import ArgumentError, about, converted
from quiree.runtime.manifest import Count

Real = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class Rotary(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """With no scaling. The fields have their names in `config.json`."""

    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 10000.0
    original_max_position_embeddings: Count

    @property
    def stretched_positions(self) -> int:
        return 0

    @property
    def magnitude(self) -> float:
        return 1.0

    def scaled(self, frequencies: HostArray) -> HostArray:
        return frequencies

    def tables(self, positions: int, head_dim: int) -> tuple[HostArray, HostArray]:
        """cos and sin, as float64 [positions, head_dim / 2]."""
        frequencies = self.scaled(self.rope_theta ** (-np.arange(0, head_dim, 2) / head_dim))
        angles = np.outer(np.arange(positions), frequencies)
        return self.magnitude * np.cos(angles), self.magnitude * np.sin(angles)


class Linear(Rotary, frozen=True, kw_only=True):
    factor: Annotated[float, msgspec.Meta(ge=1, le=1e6)]

    @property
    def stretched_positions(self) -> int:
        return int(self.original_max_position_embeddings * self.factor)

    def slowed_share(self, frequencies: HostArray) -> HostArray:
        """For each frequency, from 0 to keep it to 1 to divide it by the factor."""
        return np.ones_like(frequencies)

    def scaled(self, frequencies: HostArray) -> HostArray:
        share = self.slowed_share(frequencies).clip(0, 1)
        return np.asarray(frequencies * (1 - share + share / self.factor))


class Llama3(Linear, frozen=True, kw_only=True):
    low_freq_factor: Real = 1.0
    high_freq_factor: Real = 4.0

    @property
    def stretched_positions(self) -> int:
        """These models state their whole context, which may be less than the factor suggests."""
        return 0

    def slowed_share(self, frequencies: HostArray) -> HostArray:
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        band = max(self.high_freq_factor - self.low_freq_factor, 1e-30)
        return np.asarray((self.high_freq_factor - turns) / band)


class Yarn(Linear, frozen=True, kw_only=True):
    beta_fast: Real = 32.0
    beta_slow: Real = 1.0
    attention_factor: Real | None = None
    truncate: bool = True

    @property
    def magnitude(self) -> float:
        return self.attention_factor or 1 + 0.1 * math.log(self.factor)

    def slowed_share(self, frequencies: HostArray) -> HostArray:
        pairs = len(frequencies)
        low, high = (
            pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return (np.arange(pairs) - low) / (high - low or 0.001)


_KINDS: dict[str, type[Rotary]] = {"default": Rotary, "linear": Linear, "llama3": Llama3, "yarn": Yarn}


def read_rotary(config: Mapping[str, Any], max_positions: int) -> Rotary:
    """`config` has no null values."""
    fields: dict[str, Any] = {"original_max_position_embeddings": max_positions}
    fields |= {key: config[key] for key in Rotary.__struct_fields__ if key in config}
    blocks = [key for key in ("rope_parameters", "rope_scaling") if key in config]
    for block in blocks:
        if not isinstance(config[block], dict):
            raise ArgumentError(f"{block} is {config[block]!r}; expected an object or null")
        fields |= {key: value for key, value in config[block].items() if value is not None}
    with about(" and ".join(blocks) or "rope_theta"):
        kind = fields.pop("rope_type", fields.pop("type", "default"))
        check_choice("rope_type", kind, tuple(_KINDS))
        if fields.get("partial_rotary_factor") == 1:
            del fields["partial_rotary_factor"]
        for key in fields:
            if key not in _KINDS[kind].__struct_fields__:
                raise ArgumentError(f"{key} is not implemented for the rope_type {kind!r}")
        return converted(fields, _KINDS[kind])
