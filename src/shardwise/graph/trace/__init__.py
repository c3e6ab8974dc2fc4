"""Captures a training step as one graph of pure operators."""
