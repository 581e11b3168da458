"""Seeing the custom Functions that some code calls: what the culprit and the watch share."""
