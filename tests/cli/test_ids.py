import random

import pytest
from _pytest.junitxml import mangle_test_address

from gradconf.cli.audit.ids import Ids


@pytest.mark.parametrize("seed", range(20))
def test_pytests_dotted_names_lead_back_to_their_ids(tmp_path, seed):
    rng = random.Random(seed)
    holders = {}
    prefix = rng.choice([[], ["cpu"], ["py3.11"], ["tests"]])
    for _ in range(6):
        folders = rng.choices(["tests", "cpu", "v1.2", "Ops"], k=rng.randrange(3))
        file = "/".join([*folders, rng.choice(["test_a.py", "Test_b.py", "guide.rst"])])
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
        holder = "::".join([file, *rng.choices(["TestIt", "lower"], k=rng.randrange(3))])
        holders[".".join([*prefix, *mangle_test_address(holder)])] = holder
    assert Ids(tmp_path).of_holders(holders, ()) == holders


def test_without_the_files_capitals_mark_the_classes(tmp_path):
    found = Ids(tmp_path).of_holders(["Ops.test_a.TestIt.Inner", "Test_b"], ())
    assert list(found.values()) == ["Ops/test_a.py::TestIt::Inner", "Test_b.py"]
