"""A bundle's weights: those in its file, and the random ones that its manifest has only the recipes of."""

import functools
from collections.abc import Mapping
from pathlib import Path

from quiree.runtime.dtypes import HostArray
from quiree.runtime.samples import Sample
from quiree.runtime.tensor_files import TensorFile

# Enough for one layer, since the layers of a random model are alike.
_KEPT_SAMPLES = 32


class Weights(TensorFile):
    def __init__(self, path: Path, drawn: Mapping[str, Sample]) -> None:
        super().__init__(path)
        self._drawn, self._make = drawn, functools.lru_cache(_KEPT_SAMPLES)(Sample.make)

    def read(self, name: str) -> HostArray:
        return self._make(self._drawn[name]) if name in self._drawn else super().read(name)
