"""The graph strategies: `tp`, `pp`, `auto` and saved plans.

`trace` captures a step, and `ir` turns it into plain data, for which the planner chooses layouts. `pipeline`
cuts it into stages, `lower` writes each rank's program, and `execute` runs those.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardwise.graph.trace.capture import capture
    from shardwise.graph.trace.record import Capture, Kind, Phase, provenance

__all__ = ["Capture", "Kind", "Phase", "capture", "provenance"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These need torch. Schedules are read before it is imported, so that a wrong one fails at once."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from shardwise.graph.trace import capture, record

        return getattr(capture if name == "capture" else record, name)
