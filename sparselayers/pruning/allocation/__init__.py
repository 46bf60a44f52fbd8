"""How many weights each layer keeps, and where they may lie."""
