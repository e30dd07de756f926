"""The ab command."""
