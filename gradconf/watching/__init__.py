"""Checking the custom Functions that some code calls, on the tensors that they really get."""
