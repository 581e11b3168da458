"""Telling, without parsing, that a file can have no finding."""

import re
from collections import deque
from collections.abc import Collection

_PROSE = re.compile(
    rb"""\#[^\n\r]*"""
    rb'''|"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""|"[^"\\\n]*(?:\\.[^"\\\n]*)*"'''
    rb"""|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''|'[^'\\\n]*(?:\\.[^'\\\n]*)*'""",
    re.DOTALL,
)

# How far before a word in a string to look for the brace that would make it an f-string's code.
_FIELD_LENGTH = 40


class Mentions:
    def __init__(self, words: Collection[str]) -> None:
        self._words = [word.encode() for word in words]
        self._stems = [a for a in self._words if not any(b in a for b in {*self._words} - {a})]
        self._pattern = re.compile(rb"(?:%b)\b" % b"|".join(map(re.escape, self._words)))

    def anywhere(self, source: bytes) -> bool:
        return any(word in source for word in self._stems)

    def in_code(self, source: bytes) -> bool:
        """Whether a word stands outside comments and strings, or could through a string."""
        if not self.anywhere(source):
            return False
        hits = deque(
            found.start()
            for found in self._pattern.finditer(source)
            if not re.match(rb"\w", source[found.start() - 1 : found.start()])
            and not _line_before(source, found.start()).lstrip().startswith(b"#")
        )
        for prose in _PROSE.finditer(source) if hits else ():
            if hits[0] < prose.start():
                return True
            while hits and hits[0] < prose.end():
                hit = hits.popleft()
                before = source[max(prose.start(), hit - _FIELD_LENGTH) : hit]
                if prose[0][1:-1] in self._words or b"{" in before:
                    return True  # getattr or importorskip, or an f-string
            if not hits:
                break
        return bool(hits)


def _line_before(source: bytes, position: int) -> bytes:
    return source[source.rfind(b"\n", 0, position) + 1 : position]
