"""The running requests' state on the device, and the sampler that advances it."""
