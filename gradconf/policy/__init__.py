"""What a suite allows: approvals, expected failures and tiers. Imports no torch."""
