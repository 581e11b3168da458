import random

import pytest

from gradconf.config.rules import literal_pattern, matches_test


@pytest.mark.parametrize(
    ("pattern", "test_id", "matches"),
    [
        ("t.py::test_op[*]", "t.py::test_op[+]", True),
        ("t.py::test_op[a\\*]", "t.py::test_op[a\\xe9]", True),
        ("t.py::test_op[a\\?]", "t.py::test_op[a\\n]", True),
        ("./t.py::test_op", "t.py::test_op[+]", True),
        ("t.py::test_op", "t.py::test_operator", False),
        ("literal:t.py::test_op[**]", "t.py::test_op[**]", True),
        ("literal:t.py::test_op[**]", "t.py::test_op[+]", False),
    ],
)
def test_patterns(pattern, test_id, matches):
    assert matches_test(pattern, test_id) == matches


def test_a_literal_pattern_names_its_own_test_and_no_other():
    draw = random.Random(0)
    labels = {"".join(draw.choices("*?\\a.+", k=draw.randrange(1, 4))) for _ in range(100)}
    ids = [f"t.py::test_op[{label}]" for label in labels]
    for own in ids:
        assert [each for each in ids if matches_test(literal_pattern(own), each)] == [own]
