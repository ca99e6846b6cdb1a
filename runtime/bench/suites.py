"""A suite is a folder of bundles: the cases to time, and the compiled code that helps to time them."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import numpy as np

from quiree.runtime import files, trees
from quiree.runtime.bench.measuring import case_name
from quiree.runtime.bench.timing import Contestant, rotating
from quiree.runtime.bench.trials import Sets, Trial, unbound_module
from quiree.runtime.bench_results import PORTABLE
from quiree.runtime.bundle import Bundle
from quiree.runtime.calls import EntryPoint
from quiree.runtime.devices import Device
from quiree.runtime.errors import BundleError, CompileError
from quiree.runtime.module import Module

INDEX = "suite.json"


class Index(msgspec.Struct, frozen=True):
    """Each bundle is named by its folder."""

    cases: str | None = None
    model: str | None = None
    # For each step of a model, how many times it calls the op in each entry of `cases`.
    steps: dict[str, dict[str, int]] = {}
    # One for each CPU variant.
    probes: tuple[str, ...] = ()
    # Each case's op, called once and several times in a row.
    chains: str | None = None
    # By variant and entry: its portable form, or why that did not compile.
    portable: dict[str, dict[str, str]] = {}
    not_portable: dict[str, dict[str, str]] = {}


def chain_name(entry: str, tokens: int | None, long: bool) -> str:
    return f"{'long' if long else 'short'} {case_name(entry, tokens)}"


class Suite:
    def __init__(self, folder: Path, index: Index | None = None) -> None:
        try:
            self.index = index or msgspec.json.decode(files.read_text(folder / INDEX), type=Index)
        except msgspec.DecodeError as error:
            raise BundleError(f"{folder / INDEX} is damaged ({error}); copy it or make it again") from None
        self._folder = folder
        self._module: Callable[[str, str, Device], Module | None] = functools.lru_cache(2)(self._load)

    def bundle(self, name: str) -> Bundle:
        return Bundle(files.member(self._folder, name))

    def _load(self, name: str, variant: str, device: Device) -> Module | None:
        bundle = self.bundle(name)
        build = next((build for build in bundle.manifest.builds if build.variant == variant), None)
        return unbound_module(bundle, build, device) if build else None

    def chained(self, trial: Trial, entry: EntryPoint, sets: Sets) -> Contestant | None:
        """The time of a kernel: the difference between two chains, for each further link."""
        module = self._module(self.index.chains, trial.variant, trial.device) if self.index.chains else None
        if module is None or chain_name(trial.case.name, trial.tokens, True) not in module:
            return None
        short, long = (
            module[chain_name(trial.case.name, trial.tokens, is_long)] for is_long in (False, True)
        )
        links = len(long.signature.parameters) // len(trial.arguments)
        if len(sets) < links:  # A chain writes to no array twice.
            sets = trial.resident(module, links) if trial.donated else (sets * links)[:links]
        groups = [sets[first : first + links] for first in range(0, len(sets) - links + 1, links)]
        call = trial.prepared(long, [[value for values in group for value in values] for group in groups])
        trial.check(call()[-1])
        return Contestant(call, links - 1, trial.prepared(short, sets))

    def portable(self, trial: Trial) -> Mapping[str, Callable[[], Contestant]]:
        name, variant = trial.case.name, trial.variant
        folder = self.index.portable.get(variant, {}).get(name)
        reason = self.index.not_portable.get(variant, {}).get(name)

        def make() -> Contestant:
            module = self._module(folder, f"{variant}:portable", trial.device) if folder else None
            if module is None:
                raise CompileError(reason)
            call = trial.prepared(module[name], trial.resident(module))
            trial.check_peer([np.asarray(leaf) for leaf in trees.leaves(call())])
            return Contestant(call)

        return {PORTABLE: make} if folder or reason else {}


def loaded(trial: Trial, entry: EntryPoint, sets: Sets) -> Contestant:
    """An ordinary call, which checks its arguments and allocates its result."""
    call = rotating(functools.partial(entry, *values) for values in sets)
    trial.check(call())
    return Contestant(call)
