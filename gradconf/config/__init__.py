"""Settings, where they come from, and the scopes that change them. Imports no torch."""
