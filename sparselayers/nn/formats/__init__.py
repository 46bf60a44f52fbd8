"""The formats that a weight can have."""
