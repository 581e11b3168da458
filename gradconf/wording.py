"""Small pieces of the reports that people read."""

from collections.abc import Iterator, Sequence

_WIDTH = 200  # two lines of a usual terminal


def one_line(text: str) -> str:
    """Users' text as one short line. The middle goes, since both ends of an id or a rule matter."""
    line = " ".join(text.split())
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH // 2]} ... {line[-_WIDTH // 2 :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def columns(rows: Sequence[Sequence[str]], numbers: int = 0) -> Iterator[str]:
    """The lines of a table. The last `numbers` columns are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    signs = "<" * (len(widths) - numbers) + ">" * numbers
    for row in rows:
        cells = zip(row, signs, widths, strict=True)
        yield "  ".join(f"{cell:{sign}{width}}" for cell, sign, width in cells).rstrip()
