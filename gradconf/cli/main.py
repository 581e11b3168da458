"""The `gradconf` command."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gradconf.cli.audit import audit
from gradconf.cli.errors import UsageError
from gradconf.cli.lint import lint
from gradconf.cli.lint.findings import FORMATS
from gradconf.errors import ConfigError


def run() -> int:
    """The program. Its syntax trees hold no cycles, so collecting garbage would only cost time."""
    gc.disable()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 when clean, 1 with findings, and 2 for a wrong call."""
    options = _parser().parse_args(argv)
    try:
        if options.command == "audit":
            lines, is_clean = audit(options.jobs, options.expect)
        else:
            lines = list(FORMATS[options.format](lint(options.paths, options.diff)))
            is_clean = not lines
    except (UsageError, ConfigError) as error:
        print(f"gradconf {options.command}: {error}", file=sys.stderr)
        return 2
    try:
        print("".join(f"{_one_line(line)}\n" for line in lines), end="", flush=True)
    except BrokenPipeError:  # the reader has seen enough; Python would flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if is_clean else 1


def _one_line(text: str) -> str:
    """Names are the user's text, and must neither start a line nor steer the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradconf", description="Keep gradient tests honest.")
    commands = parser.add_subparsers(dest="command", required=True)

    option = commands.add_parser(
        "lint", help="find torch's gradcheck and loose tolerances"
    ).add_argument
    option("paths", nargs="*", type=Path, default=[Path()], metavar="PATH")
    option("--diff", metavar="REV", help="report only lines added or changed since REV")
    option("--format", type=str.lower, choices=FORMATS, default="text")

    option = commands.add_parser("audit", help="find tests and checks that no job ran").add_argument
    option("jobs", nargs="+", type=Path, metavar="JOB.xml", help="the JUnit XML of every CI job")
    option("--expect", type=Path, metavar="FILE", help="the output of pytest --collect-only -q")
    return parser
