"""DSpark: drafting a block in one pass, and sizing verify windows by confidence."""
