import asyncio
import contextvars
import copy
import dataclasses
import functools
import inspect
import pickle
import random
import subprocess
import sys
import threading

import pytest

import gradconf
from gradconf import ConfigError, current, disable, enable, settings
from gradconf.config.fields import CHECKS, KINDS, resolve


@settings(atol=1e-7)
def decorated(a, b=2):
    """Its own words."""
    return current().atol


def test_defaults_are_torchs_and_strict_adds_its_column():
    assert resolve(()).checks == ["backward_ad", "retain_graph", "undefined_grad"]
    with settings(strict=True):
        off = CHECKS.keys() - set(current().checks)
        assert off == {"batched_forward_grad", "second_order", "func", "compile"} | {
            "shapes",
            "special_values",
            "autocast",
        }
        assert not current().fast_mode


def test_blocks_nest_and_values_remember_their_source():
    with settings(atol=1e-7, rtol=0.0), settings(atol=1e-8, rtol=None, strict=True):
        assert (current().atol, current().rtol) == (1e-8, 0.0)
        assert "test_scope.py" in current().source("atol")
        assert current().source("check_forward_ad").startswith("strict=True, from settings()")
    assert (current().atol, current().source("atol")) == (1e-5, "the default")


def test_a_set_check_beats_strict_from_any_layer():
    with disable("forward_ad"), settings(strict=True):
        assert not current().check_forward_ad


def test_inherited_values_yield_and_explicit_ones_contradict():
    with enable("batched_grad"), disable("backward_ad"):
        assert not current().check_batched_grad
    with enable("batched_forward_grad"):
        assert current().check_forward_ad
    with pytest.raises(ConfigError, match="check_batched_grad=True needs check_backward_ad"):
        settings(check_batched_grad=True, check_backward_ad=False)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"fastmode": True}, "Did you mean 'fast_mode'"),
        ({"strict": 1}, "true or false"),
        ({"atol": -1}, "zero or more"),
        ({"rtol": float("nan")}, "rtol=nan"),
        ({"atol": True}, "a number"),
        ({"eps": 0}, "above zero"),
        ({"max_jacobian_entries": 1.5}, "whole number"),
    ],
)
def test_bad_settings_name_the_place_and_the_remedy(changes, words):
    with pytest.raises(ConfigError, match=rf"test_scope\.py.*{words}"):
        settings(**changes)


def test_unknown_checks_list_the_valid_ones():
    misspelt = "forward"
    with pytest.raises(ConfigError, match=r"Did you mean 'forward_ad'.*noncontiguous"):
        disable(misspelt)


def test_settings_are_frozen_and_pickle():
    with settings(atol=1e-9):
        copied = pickle.loads(pickle.dumps(current()))
        assert copied == current() and copied.source("atol") == current().source("atol")
    assert copied.changes() == {"atol": 1e-9}
    with pytest.raises(dataclasses.FrozenInstanceError):
        copied.atol = 1


@pytest.mark.parametrize("text", ["1", "TRUE", " Yes ", "on\r"])
def test_variables_as_people_type_them(monkeypatch, text):
    monkeypatch.setenv("GRADCONF_FAST_MODE", text)
    monkeypatch.setenv("GRADCONF_ATOL", "")
    assert current().fast_mode and current().atol == 1e-5
    assert "GRADCONF_FAST_MODE" in current().source("fast_mode")
    with settings(fast_mode=False):
        assert not current().fast_mode


@pytest.mark.parametrize(
    ("name", "text"),
    [("STRICT", "maybe"), ("ATOL", "-1"), ("STRIKT", "1"), ("ONLY", "fwd"), ("TIER", "quick")],
)
def test_bad_variables_are_named(monkeypatch, name, text):
    with monkeypatch.context() as patch:
        patch.setenv(f"GRADCONF_{name}", text)
        with pytest.raises(ConfigError, match=f"GRADCONF_{name}"):
            current()


def test_every_setting_has_a_variable(monkeypatch):
    for name in KINDS:
        with monkeypatch.context() as patch:
            patch.setenv(f"GRADCONF_{name.upper()}", str(getattr(current(), name)))
            assert name in current().changes()


def test_a_decorated_function_stays_a_function():
    assert (decorated(1), current().atol) == (1e-7, 1e-5)
    assert (decorated.__doc__, str(inspect.signature(decorated))) == ("Its own words.", "(a, b=2)")
    assert copy.deepcopy(decorated) is decorated is pickle.loads(pickle.dumps(decorated))


class Holder:
    @settings(atol=1e-7)
    @settings(rtol=0.0)
    def read(self):
        return current().atol, current().rtol


def test_a_bound_method_with_two_decorators_pickles():
    """Both rest on private attributes of wrapt's proxies."""
    assert pickle.loads(pickle.dumps(Holder().read))() == (1e-7, 0)


def test_marks_do_not_land_on_the_original():
    def original():
        pass

    pytest.mark.skip(settings(atol=0)(original))
    assert not hasattr(original, "pytestmark")


def test_an_outer_wrapper_inherits_marks_and_scopes():
    inner = pytest.mark.skip(settings(atol=0)(decorated))
    assert functools.wraps(inner)(lambda: None).pytestmark == inner.pytestmark


def test_a_suspended_generator_leaks_nothing():
    @settings(atol=1e-7)
    def generate():
        with settings(rtol=0.0):
            sent = yield current().atol
            yield sent, current().rtol
        return "done"

    generator = generate()
    assert inspect.isgeneratorfunction(generate)
    assert next(generator) == 1e-7
    assert (current().atol, current().rtol) == (1e-5, 1e-3)
    assert generator.send("hello") == ("hello", 0.0)
    with pytest.raises(StopIteration, match="done"):
        next(generator)


def test_coroutines_and_async_generators():
    async def read():
        await asyncio.sleep(0)
        return current().atol

    @settings(atol=1e-9)
    async def stream():
        yield await read()
        yield await read()

    async def main():
        together = await asyncio.gather(settings(atol=1e-7)(read)(), read())
        return together, [(value, current().atol) async for value in stream()]

    assert asyncio.run(main()) == ([1e-7, 1e-5], [(1e-9, 1e-5)] * 2)


def test_a_decorated_class_is_itself_and_merges_with_its_bases():
    @settings(atol=1e-7, rtol=0.0)
    class Base:
        def read(self):
            return current().atol, current().rtol

        @settings(atol=1e-9)
        @classmethod
        def own(cls):
            return current().atol

    @settings(atol=1e-8)
    class Child(Base):
        pass

    assert type(Child) is type
    assert (Base().read(), Child().read(), Child.own()) == ((1e-7, 0), (1e-8, 0), 1e-9)


def test_a_decorator_above_a_fixture_or_parameters_says_where_it_belongs():
    from absl.testing import parameterized

    for target in (pytest.fixture(lambda: 1), parameterized.parameters(1, 2)(lambda self, n: 1)):
        with pytest.raises(TypeError, match="underneath"):
            settings(atol=0)(target)


def test_one_scope_is_shared_by_threads_and_entered_again():
    scope, barrier, seen = settings(atol=1e-7), threading.Barrier(4), []

    def work():
        with scope, scope:
            barrier.wait()
            inside = current().atol
        seen.append((inside, current().atol))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert seen == [(1e-7, 1e-5)] * 4


@pytest.mark.parametrize("seed", range(10))
def test_blocks_may_end_in_any_order(seed):
    scopes = {count: settings(max_jacobian_entries=count) for count in range(6)}
    for scope in scopes.values():
        scope.__enter__()
    for count in random.Random(seed).sample(list(scopes), 6):
        assert current().max_jacobian_entries == max(scopes)
        scopes.pop(count).__exit__(None, None, None)
    assert current().max_jacobian_entries == 2**26


def test_a_block_may_end_in_another_context():
    scope = settings(atol=1e-7)
    scope.__enter__()
    contextvars.Context().run(scope.__exit__, None, None, None)
    assert current().atol == 1e-5


def test_scopes_the_plugin_and_the_commands_import_no_torch():
    code = (
        "import sys, gradconf, gradconf.testing.pytest.plugin, gradconf.cli.main\n"
        "with gradconf.settings(strict=True), gradconf.broken('func', reason='x'):\n"
        "    gradconf.current(), gradconf.GradTestCase, gradconf.when, gradconf.PolicyError\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_every_public_name_loads():
    assert all(getattr(gradconf, name) for name in gradconf.__all__)
