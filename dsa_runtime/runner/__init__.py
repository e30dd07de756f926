"""One rank's device side: it builds the model and its caches, and runs the scheduler's steps."""
