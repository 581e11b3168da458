"""The text of a file that has parsed: its columns and its `noqa` comments."""

import io
import re
import tokenize
from functools import cached_property

_NOQA = re.compile(r"#\s*noqa\b(?:\s*:\s*(?P<codes>(?:[A-Z]+\d+[,\s]*)+))?", re.IGNORECASE)


class Source:
    def __init__(self, source: bytes) -> None:
        # Python imports a file whose comments hold undecodable bytes; `tokenize` would refuse it.
        valid = io.BytesIO(source.decode(errors="replace").encode())
        encoding, _ = tokenize.detect_encoding(valid.readline)
        self._lines = io.TextIOWrapper(io.BytesIO(source), encoding, "replace").readlines()

    def column(self, line: int, utf8_offset: int) -> int:
        return len(self._lines[line - 1].encode()[:utf8_offset].decode(errors="replace")) + 1

    def silences(self, line: int, code: str) -> bool:
        if not _NOQA.search(self._lines[line - 1]):
            return False
        return any(
            not found["codes"] or code in re.findall(r"\w+", found["codes"].upper())
            for found in _NOQA.finditer(self._comments.get(line, ""))
        )

    @cached_property
    def _comments(self) -> dict[int, str]:
        tokens = tokenize.generate_tokens(iter(self._lines).__next__)
        return {each.start[0]: each.string for each in tokens if each.type == tokenize.COMMENT}
