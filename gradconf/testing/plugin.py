"""The pytest plugin. It imports torch only to adopt its checker."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from gradconf.config.environment import ONLY, TIER, environment, parse_only, parse_tier
from gradconf.config.project import Project, find_project
from gradconf.errors import ConfigError
from gradconf.policy.approvals import load_policy
from gradconf.testing.activation import Activation
from gradconf.testing.adoption import adopt
from gradconf.testing.summary import Summary

_PROJECT = pytest.StashKey[Project]()


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("gradconf", "gradient checks").addoption
    option("--gradconf-only", metavar="CHECKS", help=f"run only these checks; overrides {ONLY}")
    option("--gradconf-tier", metavar="TIER", help=f"fast (default), slow or all; overrides {TIER}")
    option("--gradconf-adopt", action="store_true", help="use gradconf for torch's gradcheck")
    option("--gradconf-survey", action="store_true", help="report what strict checks would find")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start before any conftest can import torch's checker."""
    _start(early_config)


def pytest_configure(config: pytest.Config) -> None:
    if _PROJECT not in config.stash:  # a conftest loaded this plugin
        _start(config)
    config.addinivalue_line("markers", "gradconf(**settings): gradconf settings for this test")
    surveying = config.getoption("gradconf_survey")
    config.pluginmanager.register(Activation(config, surveying), "gradconf-activation")
    config.pluginmanager.register(Summary(config.stash[_PROJECT], surveying), "gradconf-summary")


def pytest_report_header(config: pytest.Config) -> list[str]:
    project, variables = config.stash[_PROJECT], environment()
    layers = (*project.layers, *variables.layers)
    values = {name: value for layer in layers for name, value in layer.values.items()}
    facts = [f"{name}={value}" for name, value in values.items()]
    flags = {
        f"only={','.join(variables.only or ())}": variables.only,
        "adopt": project.adopt or config.getoption("gradconf_adopt"),
        "survey": config.getoption("gradconf_survey"),
        f"approvals={project.approvals and project.approvals.name}": project.approvals,
    }
    facts += [text for text, is_on in flags.items() if is_on]
    if not (facts or project.layers or os.environ.get(TIER)):
        return []
    return [f"gradconf: {', '.join([*facts, f'tier={variables.tier}'])}"]


def _start(config: pytest.Config) -> None:
    options = config.known_args_namespace
    undo = ExitStack()
    config.add_cleanup(undo.close)
    try:
        # As variables, the options also reach unittest code and child processes.
        for variable, parse in ((ONLY, parse_only), (TIER, parse_tier)):
            name = variable.lower()
            if (text := getattr(options, name, None)) is not None:
                parse(text, f"--{name.replace('_', '-')}")
                _export(variable, text, undo)
        environment()
        project = config.stash[_PROJECT] = find_project(_first_directory(config), config.rootpath)
        if project.approvals:
            load_policy(project.approvals)
    except ConfigError as error:
        raise pytest.UsageError(f"gradconf: ConfigError: {error}") from None
    if project.adopt or getattr(options, "gradconf_adopt", False):
        adopt(undo)


def _first_directory(config: pytest.Config) -> Path:
    """Where the search for the run's project table starts."""
    start = config.invocation_params.dir
    given = getattr(config.known_args_namespace, "file_or_dir", None) or ()
    paths = [Path(os.path.abspath(start / each.partition("::")[0])) for each in given]
    existing = [path for path in paths if os.path.exists(path)]
    return Path(os.path.commonpath(existing)) if existing else start


def _export(variable: str, text: str, undo: ExitStack) -> None:
    if variable in os.environ:
        undo.callback(os.environ.__setitem__, variable, os.environ[variable])
    else:
        undo.callback(os.environ.pop, variable, None)
    os.environ[variable] = text
