"""The `retrodict` command, run in a subprocess or in this process."""

import subprocess
import sys

from typer.testing import CliRunner

from retrodict.cli.commands import app

COMMAND = [sys.executable, "-m", "retrodict"]


def run_command_line(*arguments, **options):
    """Run the command in a subprocess, and return the completed process."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output
