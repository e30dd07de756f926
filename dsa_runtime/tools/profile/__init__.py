"""The profile command."""
