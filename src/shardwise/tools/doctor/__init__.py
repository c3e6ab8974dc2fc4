"""The parts of `shardwise doctor`.

Torch is only ever imported in other processes, so that a crash or a hang in it is a finding like any other.
"""
