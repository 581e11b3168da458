import inspect
import itertools
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradconf
from gradconf import ConfigError, gradcheck, gradgradcheck, turns
from tests.functions import custom, failure_of, leaf, sine, sine_without_jvp, wrong_jvp, wrong_sine
from tests.operators import CHECKERS


@pytest.mark.parametrize(("theirs", "ours"), CHECKERS.values())
def test_the_shims_have_every_option_of_torch(theirs, ours):
    offered = inspect.signature(ours).parameters
    assert offered["check_noncontiguous"].default is None
    for name, option in inspect.signature(theirs).parameters.items():
        assert offered[name].kind == option.kind
        assert offered[name].default is (option.empty if option.default is option.empty else None)
        if hasattr(gradconf.Settings, name):
            assert getattr(gradconf.Settings, name) == (option.default or False)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("theirs", "ours"), CHECKERS.values())
def test_every_combination_that_torch_accepts_works(theirs, ours, strict):
    flags = [name for name in inspect.signature(theirs).parameters if name.startswith("check_")]
    for values in itertools.product([None, False, True], repeat=len(flags)):
        options = {n: value for n, value in zip(flags, values, strict=True) if value is not None}
        try:
            theirs(torch.sin, leaf(1), **options)
        except AssertionError:
            continue
        with gradconf.settings(strict=strict):
            assert ours(torch.sin, leaf(1), **options), options


def test_contradictions_are_config_errors_even_without_raising():
    x = leaf(2)
    for checker, options in [
        (gradcheck, {"check_backward_ad": False, "check_forward_ad": False}),
        (gradcheck, {"check_backward_ad": False, "check_batched_grad": True}),
        (gradcheck, {"check_noncontigous": True}),
        (gradgradcheck, {"check_rev_over_rev": False, "check_undefined_grad": True}),
    ]:
        with pytest.raises(ConfigError):
            checker(torch.sin, x, raise_exception=False, **options)


def test_none_comes_from_the_scope_and_arguments_beat_it():
    assert not gradcheck(wrong_sine, leaf(3), check_backward_ad=None, raise_exception=False)
    assert gradcheck(wrong_jvp, leaf(3))
    with gradconf.enable("forward_ad"):
        assert failure_of(wrong_jvp, leaf(3)).check == "forward_ad"
        assert gradcheck(wrong_jvp, leaf(3), check_forward_ad=False)


def test_forward_over_reverse_follows_forward_ad():
    func = custom(torch.cos, lambda x, g: -g * wrong_jvp(x), lambda x, t: -t * x.sin())
    assert gradgradcheck(func, leaf(3))
    with gradconf.enable("forward_ad"):
        assert failure_of(func, leaf(3), gradgradcheck).check == "forward_ad"
        assert gradgradcheck(func, leaf(3), check_fwd_over_rev=False)


def test_given_and_generated_grad_outputs():
    lost = custom(torch.sin, lambda x, g: g * x.detach().cos())
    assert gradgradcheck(sine, leaf(3), leaf(3, seed=1))
    assert gradgradcheck(sine, leaf(3), (leaf(3, seed=1).detach(),))
    assert gradgradcheck(lost, leaf(3), torch.zeros(3, dtype=torch.float64, requires_grad=True))
    with pytest.raises(ValueError, match="grad_outputs has the shapes"):
        gradgradcheck(sine, leaf(3), leaf(4))
    seen = []
    spy = custom(torch.neg, lambda x, g: seen.append(g.is_contiguous()) or -g)
    assert gradgradcheck(spy, leaf(3), gen_non_contig_grad_outputs=True) and not any(seen)


def test_a_missing_jvp_says_who_asked_and_how_to_opt_out():
    with gradconf.settings(strict=True):
        error = failure_of(sine_without_jvp, leaf(3), raise_exception=False)
    assert isinstance(error, NotImplementedError) and isinstance(error, gradconf.GradcheckError)
    assert (error.check, error.cause) == ("forward_ad", "unsupported")
    for words in ("NoJvp", "strict=True", "test_shims.py", '@gradconf.disable("forward_ad")'):
        assert words in str(error)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_checks_work_where_gradients_are_off(mode):
    x = leaf(9)
    with mode():
        assert gradcheck(sine, x, strict=True) and gradgradcheck(sine, x)
        assert failure_of(wrong_sine, x).cause == "wrong_gradient"
        assert not torch.is_grad_enabled()


def test_concurrent_checks():
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda n: gradcheck(sine, leaf(n), strict=True), range(1, 60)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_inherit_a_held_lock():
    def child():
        sys.exit(0 if turns._outermost.lock.acquire(timeout=5) else 1)

    with ThreadPoolExecutor(1) as other:
        other.submit(turns._outermost.lock.acquire).result()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        other.submit(turns._outermost.lock.release).result()
    assert process.exitcode == 0


def test_a_script_is_stable_quiet_and_ignores_the_project(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.gradconf]\nstrict = true\n")
    code = (
        "import sys, warnings, torch, gradconf\n"
        "warnings.simplefilter('error'); check = gradconf.gradcheck; before = warnings.filters[:]\n"
        "assert not gradconf.current().strict\n"
        "check(torch.sin, torch.ones(9, dtype=torch.double, requires_grad=True), strict=True)\n"
        "assert warnings.filters == before and not torch.backends.flags_frozen()"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == 0
