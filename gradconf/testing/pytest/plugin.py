"""The plugin's entry point: its options, the run's project, and adoption. Imports no torch."""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from gradconf.adoption import Adoption
from gradconf.config import stack
from gradconf.config.environment import ONLY, TIER, environment, parse_only, parse_tier
from gradconf.errors import ConfigError
from gradconf.policy.approvals import load_policy
from gradconf.testing.pytest.lifecycle import Lifecycle
from gradconf.testing.pytest.projects import Projects, named_paths
from gradconf.testing.pytest.subtests import Subtests
from gradconf.testing.pytest.summary import Summary
from gradconf.testing.pytest.watcher import Watcher


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("gradconf", "gradient checks").addoption
    option("--gradconf-only", metavar="CHECKS", help=f"run only these checks; overrides {ONLY}")
    option("--gradconf-tier", metavar="TIER", help=f"fast (default), slow or all; overrides {TIER}")
    option("--gradconf-adopt", action="store_true", help="use gradconf for torch's gradcheck")
    option(
        "--gradconf-survey",
        action="store_true",
        help="report what strict checks would find, and which tolerances are needed",
    )
    option(
        "--gradconf-watch",
        action="store_true",
        help="run the strict checks on the custom Functions that the tests call",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start before any conftest can take hold of torch's checker."""
    run = early_config.stash[_RUN] = _Run(early_config)
    options = early_config.known_args_namespace
    with _as_usage_error():
        run.export(options)
    # A guess: until the conftests have added their options, the value of one looks like a path.
    given = named_paths(early_config.invocation_params.dir, options.file_or_dir or ())
    usual = named_paths(early_config.rootpath, early_config.getini("testpaths"))
    run.adopts = options.gradconf_adopt
    run.prepare_adoption([*given, *usual, early_config.invocation_params.dir])
    run.adopts = run.is_prepared


def pytest_configure(config: pytest.Config) -> None:
    if _RUN not in config.stash:  # a conftest loaded this plugin
        config.stash[_RUN] = _Run(config)
    run, surveying = config.stash[_RUN], config.option.gradconf_survey
    with _as_usage_error():
        run.export(config.option)
        project = run.projects.main
        if project.approvals:
            load_policy(project.approvals)
    run.adopts = project.adopt or config.option.gradconf_adopt
    run.prepare_adoption(())
    config.addinivalue_line("markers", "gradconf(**settings): gradconf settings for this test")
    config.pluginmanager.register(run, "gradconf-run")
    config.pluginmanager.register(Subtests(), "gradconf-subtests")
    config.pluginmanager.register(Lifecycle(run.projects, surveying), "gradconf-lifecycle")
    config.pluginmanager.register(Summary(config, run.projects, run.adopts), "gradconf-summary")
    if config.option.gradconf_watch:
        config.pluginmanager.register(Watcher(config, project), "gradconf-watcher")


class _Run:
    """What the plugin changes for the length of one run."""

    def __init__(self, config: pytest.Config) -> None:
        self.projects = Projects(config)
        self.adopts = False  # for every test, and not only for those whose own table says so
        self.is_prepared = False
        self._config = config
        self._undo = ExitStack()
        config.add_cleanup(self._undo.close)

    def export(self, options: Namespace) -> None:
        """As variables, the options also reach unittest code and child processes."""
        for variable, parse in ((ONLY, parse_only), (TIER, parse_tier)):
            name = variable.lower()
            if (text := getattr(options, name)) is not None:
                parse(text, f"--{name.replace('_', '-')}")
                if variable in os.environ:
                    self._undo.callback(os.environ.__setitem__, variable, os.environ[variable])
                else:
                    self._undo.callback(os.environ.pop, variable, None)
                os.environ[variable] = text
        environment()

    def prepare_adoption(self, paths: Iterable[Path]) -> None:
        """Put the stand-ins in place if the run adopts, or the project of one of `paths` does."""
        if not self.is_prepared and (
            self.adopts or any(self.projects.readable(path).adopt for path in paths)
        ):
            self.is_prepared = True
            self._undo.enter_context(Adoption(self._adopts_now))

    def _adopts_now(self) -> bool:
        test = stack.running_test()
        return self.adopts or (test is not None and test.project.adopt)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self.prepare_adoption([collector.path])

    def pytest_report_header(self) -> list[str]:
        project, variables = self.projects.main, environment()
        layers = (*project.layers, *variables.layers)
        values = {name: value for layer in layers for name, value in layer.values.items()}
        facts = [f"{name}={value}" for name, value in values.items()]
        flags = {
            f"only={','.join(variables.only or ())}": variables.only,
            "adopt": self.adopts,
            "survey": self._config.option.gradconf_survey,
            "watch": self._config.option.gradconf_watch,
            f"approvals={project.approvals and project.approvals.name}": project.approvals,
        }
        facts += [text for text, is_on in flags.items() if is_on]
        if not (facts or project.layers or os.environ.get(TIER)):
            return []
        return [f"gradconf: {', '.join([*facts, f'tier={variables.tier}'])}"]


_RUN = pytest.StashKey[_Run]()


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise pytest.UsageError(f"gradconf: ConfigError: {error}") from None
