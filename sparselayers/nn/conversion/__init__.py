"""Turn stock modules into our layers and back, with everything that holds their weights."""
