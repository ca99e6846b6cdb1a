"""Picks the build of a bundle that this machine can run, and trusts it only after a right answer."""

import hashlib
import warnings
from collections.abc import Sequence

from quiree.runtime import files
from quiree.runtime.bundle import Bundle
from quiree.runtime.cases import run_check
from quiree.runtime.devices import DRIVERS, Device, Request, open_device
from quiree.runtime.errors import CheckError, TargetError
from quiree.runtime.manifest import Build, Manifest
from quiree.runtime.model_cases import run_model_check
from quiree.runtime.module import Module
from quiree.runtime.target_names import VARIANT_NAMES, unknown_variant
from quiree.runtime.tpu import module_on, tpu_for


def device_for(variant: str, requires: Sequence[str], index: int = 0) -> Device:
    """Raises a `TargetError` that says why, where the variant can't run here."""
    target = variant.partition(":")[0]
    if target == "tpu" and (tpu := tpu_for(variant, index)):
        return tpu
    device = open_device(target, index)
    missing = [feature for feature in requires if feature not in device.features]
    if missing:
        raise TargetError(f"{variant} needs {', '.join(missing)}, which this {device.name} lacks")
    return device


def builds_for(bundle: Bundle, request: Request) -> list[Build]:
    builds = bundle.manifest.builds
    found = [b for b in builds if b.target == request.target and request.variant in (None, b.variant)]
    if not found:
        if request.variant and request.variant not in VARIANT_NAMES:
            raise unknown_variant(request.variant)
        name = request.variant or request.target
        raise TargetError(
            f"{bundle.folder} has no build for {name}, only {', '.join(build.variant for build in builds)}; "
            f"make one: {bundle.rebuild_command(name)}"
        )
    return found


def open_build(bundle: Bundle, build: Build, device: Device) -> Module:
    return module_on(device, bundle.manifest, build, bundle.read, bundle.weights)


def load(path: files.PathLike, target: str | None = None) -> Module:
    """Loads a bundle on `target`, or with none, on the best of its targets that can run here."""
    return load_bundle(Bundle(path), target)


def load_bundle(bundle: Bundle, target: str | None) -> Module:
    request = None if target is None else Request.parse(target)
    builds = builds_for(bundle, request) if request else bundle.manifest.builds
    usable, reasons = [], []
    for build in sorted(builds, key=lambda build: list(DRIVERS).index(build.target)):
        try:
            usable.append((build, device_for(build.variant, build.requires, request.index if request else 0)))
        except TargetError as error:
            reasons.append(str(error))
            continue
        if not (usable[-1][1].is_software or usable[-1][1].emulated):
            break
    if not usable:
        remedy = bundle.rebuild_command("cpu")
        raise TargetError(
            f"can't run {bundle.folder} here: {'; '.join(dict.fromkeys(reasons))}. "
            f"To build it for this CPU: {remedy}"
        )
    build, device = min(usable, key=lambda pair: (pair[1].emulated, pair[1].is_software))
    if device.emulated:
        warnings.warn(f"JAX sees no TPU, so {build.variant} is emulated on the CPU, slowly", stacklevel=3)
    plain = _plain_beside(build, builds)
    if plain:
        try:
            return _open_checked(bundle, build, device)
        except (CheckError, TargetError) as error:
            warnings.warn(f"plain Vulkan takes the place of {build.variant}: {error}", stacklevel=3)
            build = plain
    return _open_checked(bundle, build, device)


def _plain_beside(build: Build, builds: Sequence[Build]) -> Build | None:
    """For a build with cooperative matrices, the one without."""
    return next((b for b in builds if b is not build and b.variant == build.target == "vulkan"), None)


def _entries_to_check(manifest: Manifest, build: Build) -> list[str]:
    """One for each kind of cooperative matrix that the build uses, or else its smallest entry."""

    def argument_bytes(name: str) -> int:
        return sum(tensor.nbytes for _, tensor in manifest.programs[manifest.entries[name].program].leaves())

    names, smallest = sorted(manifest.entries, key=argument_bytes), dict[str, str]()
    for name in names:
        program = manifest.entries[name].program
        for symbol in manifest.programs[program].symbols(program):
            for kernel in (kernel for choice in build.choices[symbol] for kernel in choice.kernels):
                if kernel.startswith("cooperative"):
                    smallest.setdefault(kernel, name)
    return list(dict.fromkeys(smallest.values())) or names[:1]


def _open_checked(bundle: Bundle, build: Build, device: Device) -> Module:
    manifest, module = bundle.manifest, open_build(bundle, build, device)
    key = hashlib.sha256("\n".join([bundle.checksum, build.variant, device.identity]).encode())
    record = files.cache_folder("verdicts") / key.hexdigest()
    if files.recall(record) == b"pass":
        return module
    check = run_model_check if manifest.model else run_check
    for name in ["step"] if manifest.model else _entries_to_check(manifest, build):
        for outcome in check(bundle, name, module, quick=True):
            if outcome.verdict.problem:
                raise CheckError(
                    f"{bundle.folder} gives a wrong answer on {build.variant} ({device.name}), so it was not "
                    f"loaded. {name}: {outcome.verdict.problem}. `quiree parity` on the bundle shows more"
                )
    files.remember(record, b"pass")
    return module
