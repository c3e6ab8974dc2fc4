"""Trainer and TRL on any number of ranks."""
