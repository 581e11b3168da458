"""`broken`, `crashes` and `GRADCONF_ONLY`, call by call."""

import pytest
import torch

import gradconf
from gradconf import ConfigError, broken, crashes, gradcheck
from tests.functions import custom, failure_of, leaf, sine, sine_without_jvp, wrong_jvp, wrong_sine

pytestmark = pytest.mark.gradconf(strict=True)


def test_broken_absorbs_its_check_while_the_others_must_pass():
    with broken("forward_ad", reason="no jvp"):
        assert gradcheck(sine_without_jvp, leaf(3))
        assert gradcheck(sine, leaf(3))  # one failure in the scope is enough
        assert failure_of(lambda x: wrong_jvp(x).view(-1), leaf(2, 2)).check == "noncontiguous"


def test_broken_fails_once_the_check_passes():
    with pytest.raises(AssertionError, match="remove the marker"), broken("forward_ad", reason="r"):
        gradcheck(sine, leaf(3))


def test_match_narrows_by_the_text():
    with broken("forward_ad", reason="no jvp", match="NoJvp"):
        assert gradcheck(sine_without_jvp, leaf(3))
        assert failure_of(wrong_jvp, leaf(3)).cause == "wrong_gradient"


def test_naming_a_check_that_is_off_is_an_error_unless_only_left_it_out(monkeypatch):
    with pytest.raises(ConfigError, match="func, which is off"), broken("func", reason="r"):
        gradcheck(sine, leaf(3))
    monkeypatch.setenv("GRADCONF_ONLY", "backward_ad")
    with broken("forward_ad", reason="r"):
        assert gradcheck(sine, leaf(3))


@pytest.mark.parametrize(
    ("check", "options"),
    [("jvp", {"reason": "r"}), ("func", {"reason": " "}), ("func", {"reason": "r", "match": "("})],
)
def test_bad_markers(check, options):
    with pytest.raises(ConfigError):
        broken(check, **options)


def test_broken_never_absorbs_a_config_error():
    with pytest.raises(ConfigError, match="atol"), broken("backward_ad", reason="r"):
        gradcheck(wrong_sine, leaf(3), atol=-1)


def test_a_crashing_mode_is_never_reached_by_any_check():
    def fatal(x, t):
        raise SystemExit

    func = custom(torch.sin, lambda x, g: g * x.cos(), fatal)
    inputs = (leaf(3), leaf(3))
    with crashes("forward_ad", reason="segfault"):
        assert gradcheck(
            lambda a, b: func(a) * b,
            inputs,
            check_forward_ad=True,
            check_batched_forward_grad=True,
            check_second_order=True,
        )
    with crashes("backward_ad", reason="segfault"):
        assert gradcheck(custom(torch.sin, fatal, lambda x, t: t * x.cos()), leaf(3))


@pytest.mark.parametrize(
    ("only", "fails"),
    [("", True), ("ALL", True), (" Forward_AD , func", True), ("backward_ad,batched_grad", False)],
)
def test_only_narrows(monkeypatch, only, fails):
    monkeypatch.setenv("GRADCONF_ONLY", only)
    assert gradcheck(wrong_jvp, leaf(3), raise_exception=False) != fails


@pytest.mark.parametrize("only", ["undefined_grad", "noncontiguous", "nonzero_grad"])
def test_one_checks_job_does_not_trip_over_a_known_failure(monkeypatch, only):
    monkeypatch.setenv("GRADCONF_ONLY", only)
    with broken("forward_ad", reason="no jvp"):
        assert gradcheck(lambda a, b: sine_without_jvp(a) * b, (leaf(3), leaf(3)))


def test_when_rejects_a_call_without_decorators():
    with pytest.raises(ConfigError, match="at least one decorator"):
        gradconf.when(True)
