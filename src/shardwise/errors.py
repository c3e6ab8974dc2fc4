"""Every error that Shardwise raises. Each says what happened, where, and what to do next."""


class ShardwiseError(Exception):
    """The base of all our errors."""


class UsageError(ShardwiseError, ValueError):
    """An argument or a call that cannot be honoured."""


class BackendUnavailable(ShardwiseError):
    """A backend was asked for that this installation or this job cannot provide."""


class CollectiveMismatch(ShardwiseError):
    """Ranks disagree on a collective: its kind, shape, dtype, arguments or order."""


class RankLost(ShardwiseError):
    """A rank died or left while others still needed it."""


class RankTimeout(ShardwiseError, TimeoutError):
    """A rank is alive, but did not arrive in time."""


class RankFailed(ShardwiseError):
    """A rank failed, and its own exception cannot be handed to the caller."""


class CaptureError(ShardwiseError):
    """A model cannot be traced into one graph."""


class PlanError(ShardwiseError):
    """No plan meets the constraints, or a plan does not suit this model or job."""


class DataError(ShardwiseError):
    """A sample or a file of data cannot be read, or does not suit the model."""


class CheckpointError(ShardwiseError):
    """A checkpoint cannot be written, or is damaged, or does not suit this run."""


class ShardwiseWarning(UserWarning):
    """The result may differ from a single device's, or a step was skipped."""
