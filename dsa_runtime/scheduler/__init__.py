"""The host's side of a step: requests, batching, and who holds which pages and states. It needs no torch."""
