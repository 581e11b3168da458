"""The `gradconf` command. Imports no torch."""
