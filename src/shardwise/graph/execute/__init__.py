"""`Run` under a graph strategy: from a function and a batch to a plan, programs and their results."""
