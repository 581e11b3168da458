from itertools import takewhile


def section(result, title):
    """The text under one of the survey's headings."""
    start = next(n for n, line in enumerate(result.outlines) if line.strip("= ") == title)
    return "\n".join(takewhile(lambda line: line[:1] != "=", result.outlines[start + 1 :])) + "\n"
