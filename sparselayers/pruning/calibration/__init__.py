"""Pruning that uses statistics of what each layer receives from sample inputs."""
