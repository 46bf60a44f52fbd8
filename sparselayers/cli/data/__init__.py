"""Read the files that the commands are given: text, tables and images."""
