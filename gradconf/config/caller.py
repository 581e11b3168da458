"""Naming the line that called gradconf, as the source of a value."""

import sys


def caller(name: str) -> str:
    """Describe the place that called the public function `name`."""
    frame = sys._getframe(2)
    if frame.f_globals.get("__name__") == "gradconf.adoption" and frame.f_back:
        frame = frame.f_back
    return f"{name}() at {frame.f_code.co_filename}:{frame.f_lineno}"
