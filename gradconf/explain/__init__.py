"""Turning a verdict into a failure that says what is wrong, where, and what to do."""
