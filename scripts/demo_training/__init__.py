"""Training of the embedded demo model.

Nothing here imports the runtime, so the model in this package is also an independent check on it.
"""
