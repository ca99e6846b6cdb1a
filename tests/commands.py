"""Runs the `quiree` command, and Python programs, as a user would."""

import contextlib
import io
import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from unittest import mock

from quiree.cli import main


@dataclass(frozen=True)
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def quiree_command(*words):
    """In this process, which saves importing JAX each time. A traceback fails the test."""
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["quiree", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ended:
            status = ended.code or 0
    return Finished(status, out.buffer.getvalue().decode(), err.getvalue())


def python(program, *arguments, executable=sys.executable, **options):
    command = [executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False, **options)
    return Finished(ended.returncode, ended.stdout, ended.stderr)
