"""The workings of `shardwise check`.

The script runs on N ranks first, and is only read. Then it runs on one rank, where every tensor is plain
and can be written. That run *follows* the first: it compares each gradient and weight with the recorded
one, and takes the recorded one in its place. So every step starts from the same weights, every optimizer
step from the same gradients, and rounding has no time to grow.

What is left over is rounding if it is tiny. If it is not, a third run follows the first on one rank with
*nudged* weights and gradients, to measure how far this model carries a rounding error.
"""
