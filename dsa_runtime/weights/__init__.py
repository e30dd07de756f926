"""A checkpoint's files, and how its tensors become one rank's weights."""
