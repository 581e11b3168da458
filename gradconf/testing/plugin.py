"""The entry point of an editable installation that has not been renewed."""

pytest_plugins = ["gradconf.testing.pytest.plugin"]
