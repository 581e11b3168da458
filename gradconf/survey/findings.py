"""Describing a failure so that others of its kind, and no more, fall under one rule."""

import re

from gradconf.config.stack import RunningTest
from gradconf.policy.surveyed import Finding
from gradconf.survey.places import place_of_error

# Indices, shapes, addresses and numbers, which change with the inputs.
_VARIABLE = re.compile(r"(?:\[[^\]]*\])+|\b0x[\da-f]+|-?(?<!\w)(?:\d[\d.e+-]*|inf\b|nan\b)")
_MATCHED_CHARACTERS = 100  # keeps a rule on one line
_MATCHED_PIECES = 4  # each further `.*` multiplies the time of a search that fails
_SHOWN_LINES = 4  # a headline, and the numbers of a wrong entry


def cause_of(error: Exception) -> str:
    return str(getattr(error, "cause", "error"))


def finding_of(check: str, error: Exception, test: RunningTest, needs_rule: bool) -> Finding:
    cause = cause_of(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    if cause == "unsupported":  # what was asked for, and the function's own error
        lines = lines[:2]
    operator = getattr(error, "operator", None)
    if operator and (refusal := f": {operator} does not support") in lines[0]:
        match = _escape(refusal)
    elif cause == "vacuous":  # for one reason on this draw, and for another on the next
        operator, match = None, _pattern(lines[0].removeprefix(f"{check}: ").partition(":")[0])
    else:
        telling = lines[-1] if cause == "unsupported" else lines[0]
        operator, match = None, _pattern(telling.removeprefix(f"{check}: "))
    shown = "\n".join(lines[:_SHOWN_LINES]).removeprefix(f"{check}: ")
    message = f"{type(error).__name__}: {shown}" if cause == "error" else shown
    return Finding(check, cause, match, operator, message, place_of_error(error, test), needs_rule)


def _pattern(line: str) -> str:
    if not line:
        return r"\A\s*\Z"
    pieces = [piece for piece in _VARIABLE.split(line[:_MATCHED_CHARACTERS]) if piece.strip()]
    return ".*".join(map(_escape, pieces[:_MATCHED_PIECES])) or _escape(line[:_MATCHED_CHARACTERS])


def _escape(text: str) -> str:
    return re.escape(text).replace("\\ ", " ")
