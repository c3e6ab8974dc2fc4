"""Lightning on any number of ranks."""
