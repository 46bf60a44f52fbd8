"""Which weights a recipe prunes."""
