"""Program lookup, quoting and waiting, with Windows's rules applied on any system."""

import os
import shlex
import signal
import sys
import threading
from _thread import interrupt_main

import pytest

import retrodict as rd
from retrodict.system import commands, waiting
from retrodict.system.children import describe_exit_status


@pytest.fixture
def windows(monkeypatch, tmp_path):
    monkeypatch.setattr(commands, "IS_WINDOWS", True)
    monkeypatch.setenv("PATHEXT", ".COM;.EXE;.BAT;.CMD;.VBS")
    monkeypatch.setenv("COMSPEC", "cmd.exe")
    monkeypatch.setenv("PATH", str(tmp_path / "WindowsApps"))
    (tmp_path / "WindowsApps").mkdir()


@pytest.mark.usefixtures("windows")
@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("./flow", ["flow", "flow.bat", "flow.exe"], "flow.exe"),
        ("./flow", ["flow.vbs", "flow.cmd", "WindowsApps/flow.exe"], "flow.cmd"),
        ("flow-2.1", ["flow-2.1.exe"], "flow-2.1.exe"),
        ("flow.bat", ["flow.bat", "flow.bat.exe"], "flow.bat"),
        ("flow", ["flow.exe", "WindowsApps/flow.bat"], "WindowsApps/flow.bat"),
        ("python3", ["WindowsApps/python3.exe"], sys.executable),
        (
            "python3",
            ["WindowsApps/python3.exe", "WindowsApps/PythonSoftwareFoundation.Python"],
            "WindowsApps/python3.exe",
        ),
    ],
)
def test_windows_programs_are_found_without_their_extension(tmp_path, name, files, expected):
    for file in files:
        (tmp_path / file).touch()
    assert commands.find_program(name, [tmp_path]) == str(tmp_path / expected)


@pytest.mark.skipif(os.name != "posix", reason="needs sh")
@pytest.mark.usefixtures("windows")
def test_a_program_is_copied_and_watched_under_its_full_name(tmp_path):
    program = tmp_path / "flow.exe"
    program.write_text("#!/bin/sh\necho $1 > y")
    program.chmod(0o755)
    for files in (["flow"], []):
        model = rd.Executable(["./flow", "{{k}}"], files=files, output="y", folder=tmp_path)
        assert model(k=2) == 2
    program.write_text("edited")
    with pytest.raises(rd.RetrodictError, match=r"flow\.exe was changed"):
        model(k=2)


@pytest.mark.parametrize("name", ["python", "python3"])
def test_a_missing_python_is_this_interpreter(monkeypatch, tmp_path, name):
    monkeypatch.setenv("PATH", str(tmp_path))
    model = rd.Executable([name, "-S", "-c", "print({{k}})"], output="retrodict.log")
    assert model(k=2) == 2


@pytest.mark.usefixtures("windows")
@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (r"a\problem.toml", r"a\problem.toml"),
        (r"my project\a", r'"my project\a"'),
        ("R&D", '"R&D"'),
        ("a b\\", r'"a b\\"'),
        ("%TEMP%", '""^%"TEMP"^%""'),
        ("", '""'),
    ],
)
def test_arguments_are_quoted_for_cmd(argument, expected):
    assert commands.quote_argument(argument) == expected


@pytest.mark.usefixtures("windows")
def test_a_batch_file_gets_its_arguments_unchanged(tmp_path):
    (script := tmp_path / "my model.BAT").touch()
    line = commands.build_command_line([str(script), "a&b", "1.5"])
    assert line == f'cmd.exe /d /s /c ""{script}" "a&b" 1.5"'


@pytest.mark.skipif(os.name != "posix", reason="tests the quoting of sh")
def test_arguments_are_quoted_for_sh():
    assert shlex.split(commands.quote_argument("it's $HOME")) == ["it's $HOME"]


def test_a_windows_crash_code_is_hexadecimal():
    assert describe_exit_status(3221225477) == "with status 0xC0000005"


def test_a_call_that_signals_cannot_end_is_interruptible(monkeypatch):
    monkeypatch.setattr(waiting, "SIGNALS_INTERRUPT_CALLS", False)
    monkeypatch.setattr(waiting, "POLL_SECONDS", 0.01)
    assert waiting.call_interruptibly(lambda: 3) == 3
    with pytest.raises(ZeroDivisionError):
        waiting.call_interruptibly(lambda: 1 / 0)
    released = threading.Event()
    # A background job inherits an ignored Ctrl-C.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            waiting.call_interruptibly(lambda: interrupt_main() or released.wait(60))
    finally:
        released.set()
        signal.signal(signal.SIGINT, previous_handler)
