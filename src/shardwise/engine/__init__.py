"""What the eager engine and the graph engine share."""
