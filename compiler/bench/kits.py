"""Makes a kit: a folder that checks and times quiree on a machine with no network and no compiler."""

import json
import platform
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from quiree.compiler import entries
from quiree.compiler.bench.jobs import WORKLOADS, read_job
from quiree.compiler.bench.suites import Extras, write_suite
from quiree.compiler.bundling import Compiled
from quiree.runtime import outputs
from quiree.runtime.errors import ArgumentError, Error
from quiree.runtime.manifest import symbol_from
from quiree.runtime.parity import Progress
from quiree.targets.variant import Variant

# `kit_runner.py` knows these names too.
_PLAN, _RUNNER, _BUNDLES, _WHEELS = "kit.json", "run.py", "bundles.tar.xz", "wheels"
_ANSWER_VALUES = 16 << 10
_MANYLINUX = ("2014", "_2_17", "_2_24", "_2_26", "_2_27", "_2_28")
# A GPU wants a prompt in larger chunks than a model has by default.
_DEFAULT_SOURCES: dict[str, Mapping[str, str]] = {
    str(WORKLOADS / "gpu.toml"): {},
    str(WORKLOADS / "llama-8b.json"): {"context": "4160", "pages": "136", "tokens": "1,8,512"},
}


def _is_only_a_kit(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()} - {_WHEELS}
    return names == {_PLAN, _RUNNER, _BUNDLES} and all(
        path.suffix == ".whl" for path in folder.glob(f"{_WHEELS}/*")
    )


def write_kit(
    destination: Path,
    sources: Sequence[str],
    variants: Sequence[Variant],
    python: str | None,
    portable: bool,
    progress: Progress,
) -> None:
    """`python` is the other machine's version, such as 3.12. With None, the kit has no wheels."""
    jobs = {source: dict[str, str]() for source in sources} or _DEFAULT_SOURCES
    names = [symbol_from(Path(source).stem) for source in jobs]
    if len({name.lower() for name in names}) < len(names):
        raise ArgumentError(f"two of {', '.join(sources)} have the same name; rename one")
    with (
        outputs.replacing(destination, _is_only_a_kit, "a quiree kit") as folder,
        outputs.scratch() as bundles,
    ):
        if python:
            progress("wheels", 0, 1)
            _add_wheels(folder / _WHEELS, python)
        checked = [] if sources else [_add_parity(bundles / "ops", variants, progress)]
        extras = Extras(portable=portable, answer_values=_ANSWER_VALUES)
        for name, (source, parameters) in zip(names, jobs.items(), strict=True):
            job = read_job(source, parameters, [], progress)
            index = write_suite(bundles / name, job, variants, extras, progress).index
            checked.append(f"{name}/{index.model or index.cases}")
        progress("compressing", 0, 1)
        with tarfile.open(folder / _BUNDLES, "w:xz") as archive:  # Compiled code shrinks to a tenth.
            for path in sorted(bundles.iterdir()):
                archive.add(path, path.name)
        shutil.copyfile(Path(__file__).with_name("kit_runner.py"), folder / _RUNNER)
        targets = list(dict.fromkeys(variant.target for variant in variants))
        (folder / _PLAN).write_text(
            json.dumps({"targets": targets, "parity": checked, "bench": names}, indent=1)
        )


def _add_parity(folder: Path, variants: Sequence[Variant], progress: Progress) -> str:
    cases, sources = entries.builtin_cases(full=False), []
    for done, (name, (op, parameters)) in enumerate(cases.items()):
        progress(name, done, len(cases))
        sources.append(entries.from_op(op, parameters, name))
    return Compiled(sources, variants, progress=progress).save(folder).name


def _add_wheels(folder: Path, python: str) -> None:
    """quiree's is built from where it was installed from. The others are what it needs, for Linux."""
    installed = metadata.distribution("quiree")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    source = origin.get("url", f"quiree=={installed.version}")
    if "vcs_info" in origin:
        source = "{vcs}+{url}@{commit_id}".format(url=source, **origin["vcs_info"])
    _pip("wheel", "--no-deps", "--wheel-dir", folder, source)
    platforms = [f"--platform=manylinux{tag}_{platform.machine()}" for tag in _MANYLINUX]
    _pip(
        "download",
        "--only-binary=:all:",
        f"--python-version={python}",
        *platforms,
        "--dest",
        folder,
        *folder.iterdir(),
    )


def _pip(*words: str | Path) -> None:
    ended = subprocess.run([sys.executable, "-m", "pip", *words], capture_output=True, text=True, check=False)
    if ended.returncode:
        lines = ended.stderr.strip().splitlines() or [f"exit status {ended.returncode}"]
        cause = next((line for line in lines if line.lower().startswith("error")), lines[-1])
        raise Error(
            f"pip can't get the kit's wheels: {cause}. If the other machine has quiree, pass --no-wheels"
        )
