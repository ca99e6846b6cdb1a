"""Kills, Ctrl-C, full disks, read-only folders and a shared cache. The scenarios are in `interruptions`."""

import subprocess
import sys
from pathlib import Path

SCENARIOS = ["quantize", "compile", "while_iree_runs", "between_two_renames", "read_only", "shared_cache"]


def test_the_earlier_output_stays_whole_and_no_litter_grows(tmp_path):
    command = [sys.executable, Path(__file__).with_name("interruptions.py"), tmp_path, *SCENARIOS]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert (ended.returncode, ended.stdout.split()) == (0, SCENARIOS), ended.stderr
