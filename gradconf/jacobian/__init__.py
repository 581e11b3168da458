"""Deciding whether a Jacobian is right: plan, probe, locate, judge."""
