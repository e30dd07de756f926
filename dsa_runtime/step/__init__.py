"""What a step needs on the device: request state, sampling and prefill."""
