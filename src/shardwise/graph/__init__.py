"""The graph strategies: `tp`, `pp`, `ep`, `cp`, `auto` and saved plans.

`trace` captures a step, and `ir` turns it into plain data, for which the planner chooses layouts.
`pipeline_stages` cuts it into stages, and `lower` writes each rank's program. `execute` runs those, in the
order that `pipeline_schedules` gives.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardwise.graph.trace.capture import capture
    from shardwise.graph.trace.result import Capture, Kind, Phase, provenance

__all__ = ["Capture", "Kind", "Phase", "capture", "provenance"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These need torch. Schedules are read before it is imported, so that a wrong one fails at once."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from shardwise.graph.trace import capture, result

        return getattr(capture if name == "capture" else result, name)
