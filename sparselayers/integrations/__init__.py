"""What sparse layers need of other libraries, and of the rest of torch."""
