"""What strict checks would find in a suite, and which tolerances it needs. Imports no torch."""
