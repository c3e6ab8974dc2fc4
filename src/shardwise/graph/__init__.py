"""A training step as one graph of pure operators."""

from shardwise.graph.record import Capture, Input, Kind, Phase, Provenance, Replay, provenance
from shardwise.graph.step import capture

__all__ = ["Capture", "Input", "Kind", "Phase", "Provenance", "Replay", "capture", "provenance"]
