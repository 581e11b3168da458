"""Context managers and decorators that open frames. Imports no torch."""
