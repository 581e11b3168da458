"""The unittest mixin and the pytest plugin."""
