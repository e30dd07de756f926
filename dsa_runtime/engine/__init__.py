"""The engine: requests, scheduling on the host, and the runner that drives the device."""
