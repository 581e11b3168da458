import linecache
import re

from tests.functions import failure_of


def culprit_of(func, inputs, checker=None, cause="wrong_gradient", **options):
    """The culprit, and the source lines that it names."""
    error = failure_of(func, inputs, checker, **options)
    assert error.cause == cause, error
    places = re.findall(r" at (\S+):(\d+)", error.culprit or "")
    return error.culprit, "".join(linecache.getline(file, int(line)) for file, line in places)
