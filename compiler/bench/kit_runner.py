"""Checks and times quiree on this machine, with no network. Other options go to `quiree bench`.

It unpacks the kit into temporary folders, and writes one JSON file for each step and target.
"""

import argparse
import fnmatch
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

KIT = Path(__file__).resolve().parent
# quiree's exit statuses, least grave first. Any other is a crash, and the gravest.
_GRAVITY = {0: 0, 3: 1, 2: 2, 1: 3}


def _quiree(*words: str | Path, output: Path | None = None) -> int:
    """Each run has its own process, so that a driver's crash loses no other results."""
    command = [sys.executable, "-m", "quiree.cli", *map(str, words)]
    ended = subprocess.run(command, stdout=subprocess.PIPE if output else None, check=False)
    if output and ended.stdout:
        output.write_bytes(ended.stdout)
    return ended.returncode


def _install(site: str) -> None:
    if wheels := sorted(KIT.glob("wheels/*.whl")):
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", site]
        if subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, *wheels], check=False
        ).returncode:
            version = f"{sys.version_info.major}.{sys.version_info.minor}"
            sys.exit(f"pip can't install the wheels; this machine needs a kit made with --python {version}")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))


def _run(kind: str, path: str, target: str, bundles: Path, results: Path, options: list[str]) -> int:
    output = results / f"{kind}-{path.partition('/')[0]}-{re.sub('[:/]+', '_', target)}.json"
    output.unlink(missing_ok=True)
    print(f"\n== {kind} {path} on {target}", flush=True)
    extra = ["--peers", *options] if kind == "bench" else []
    status = _quiree(kind, bundles / path, "-t", target, "--json", *extra, output=output)
    if kind == "bench" and output.exists():
        _quiree("bench", "--from", output)
    elif output.exists():
        rows = json.loads(output.read_bytes())["rows"]
        for row in (row for row in rows if row["status"] == "fail"):
            print(ascii(f"FAIL {row['entry']} on {row['target']}: {row['reason']}")[1:-1])
        print(
            ", ".join(f"{sum(row['status'] == s for row in rows)} {s}" for s in ("pass", "fail", "not run"))
        )
    print(f"== exit status {status}", flush=True)
    return status


def main() -> int:
    plan = json.loads((KIT / "kit.json").read_bytes())
    steps = [(kind, path) for kind in ("parity", "bench") for path in plan[kind]]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-o", "--output", type=Path, default=Path("results"), help="the folder for results")
    parser.add_argument("-t", "--target", action="append", help=f"by default {', '.join(plan['targets'])}")
    listed = ", ".join(f"'{kind} {path}'" for kind, path in steps)
    parser.add_argument("--only", default="*", metavar="PATTERN", help=f"the steps to run, of {listed}")
    given, options = parser.parse_known_args()
    steps = [step for step in steps if fnmatch.fnmatchcase(" ".join(step), given.only)]
    if not steps:
        parser.error(f"no step matches {given.only!r}; the steps are {listed}")
    given.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site, tempfile.TemporaryDirectory() as bundles:
        _install(site)
        with tarfile.open(KIT / "bundles.tar.xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 brought it.
            archive.extractall(bundles)
        targets = given.target or plan["targets"]
        statuses = [
            _run(*step, target, Path(bundles), given.output, options) for target in targets for step in steps
        ]
    gravest = max(statuses, key=lambda status: _GRAVITY.get(status, len(_GRAVITY)))
    return gravest if gravest in _GRAVITY else 1


if __name__ == "__main__":
    sys.exit(main())
