"""What the commands do. `cli` only parses their arguments and prints."""
