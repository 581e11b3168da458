import os
import subprocess
import sys
from pathlib import Path

import gradconf
from gradconf.cli.main import main
from tests.cli.test_lint import USE


def start_lint(**variables):
    variables |= {"PYTHONPATH": str(Path(gradconf.__file__).parents[1])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-m", "gradconf", "lint"]
    return subprocess.Popen(command, env=os.environ | variables, **pipes)


def test_a_pipe_whose_encoding_lacks_a_letter(write):
    write("é∂.py", USE)
    out, err = start_lint(PYTHONIOENCODING="cp1252").communicate()
    assert out.startswith(b"\xe9\\u2202.py:2:1: GC001") and not err


def test_a_reader_that_stops_early(write):
    write("a.py", USE * 2000)  # more findings than a pipe holds
    with start_lint() as process:
        assert process.stdout.readline().startswith(b"a.py:2:1: GC001")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_a_name_never_starts_a_line(write, capsys):
    case = '<testcase classname="a" name="test[x&#10;clean&#13;&#x2028;]"><skipped/></testcase>'
    write("job.xml", f'<testsuite><testcase classname="a" name="ran"/>{case}</testsuite>')
    assert main(["audit", "job.xml"]) == 1
    assert capsys.readouterr().out.splitlines()[1:] == [
        r"  a.py::test[x\nclean\r\u2028]: no reason given"
    ]
