"""What one step needs on the device: request state, sampling settings and the step functions."""
