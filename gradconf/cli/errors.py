"""The error that ends a command with status 2."""


class UsageError(Exception):
    """The command cannot do its work. The message names the cause."""
