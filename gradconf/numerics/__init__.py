"""Comparing derivatives with finite differences. Knows nothing of scopes."""
