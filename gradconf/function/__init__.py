"""The user's function as a repeatable map: arguments, state, layouts and both AD modes."""
