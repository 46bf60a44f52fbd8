"""A pass over a torch.compile graph that turns chains of our products into native calls."""
