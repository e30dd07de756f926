"""The round, and the drafters that feed it."""
