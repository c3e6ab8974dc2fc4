"""The parts of `shardwise calibrate`."""
