"""Small pieces of the reports that people read."""

_WIDTH = 200  # two lines of a usual terminal


def one_line(text: str) -> str:
    """Users' text as one short line. The middle goes, since both ends of an id or a rule matter."""
    line = " ".join(text.split())
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH // 2]} ... {line[-_WIDTH // 2 :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
