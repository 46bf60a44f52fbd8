"""What differs for tensors that are not on the CPU."""
