"""Kills, Ctrl-C, full disks, read-only folders and a shared cache. The scenarios are in `interruptions`."""

import os
import subprocess
import sys
from pathlib import Path

from quiree.runtime.outputs import scratch

SCENARIOS = ["quantize", "compile", "while_iree_runs", "between_two_renames", "read_only", "shared_cache"]


def test_the_earlier_output_stays_whole_and_no_litter_grows(tmp_path):
    command = [sys.executable, Path(__file__).with_name("interruptions.py"), tmp_path, *SCENARIOS]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert (ended.returncode, ended.stdout.split()) == (0, SCENARIOS), ended.stderr


def test_scratch_that_may_be_in_use_is_left_alone(tmp_path):
    recent, old = (tmp_path / f".quiree-scratch-elsewhere-{name}" for name in ("recent", "old"))
    for folder in (recent, old):
        (folder / "work").mkdir(parents=True)
    os.utime(old, (0, 0))
    with scratch(tmp_path) as first:
        os.utime(first.parent, (0, 0))
        with scratch(tmp_path):
            assert first.exists()
    assert list(tmp_path.iterdir()) == [recent]
