import pytest

import gradconf
from gradconf.culprit import blame
from tests.functions import custom, leaf

doubled = custom(lambda x: x.clone(), lambda x, g: 2 * g, name="Doubled")


def model(x):
    return doubled(x.sin())


@pytest.mark.parametrize(("match", "searches"), [("wrong gradient", 0), ("Culprit: .*Doubled", 1)])
def test_no_culprit_is_sought_for_a_failure_that_is_absorbed(monkeypatch, match, searches):
    seen, find = [], blame.find_culprits
    monkeypatch.setattr(blame, "find_culprits", lambda *given: seen.append(0) or find(*given))
    with gradconf.broken("backward_ad", reason="known", match=match):
        assert gradconf.gradcheck(model, leaf(3))
        assert len(seen) == searches
        assert "Doubled" in gradconf.report(model, leaf(3))["backward_ad"].error.culprit
