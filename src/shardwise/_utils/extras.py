"""Turns the import of a package that is not installed into the install line of its extra."""

import contextlib
from collections.abc import Iterator

from shardwise._utils.wording import install_line
from shardwise.errors import UsageError

_MODULES_OF_EXTRAS = (
    *("PIL", "simplejpeg", "google", "google_crc32c", "av", "pyarrow"),
    *("accelerate", "transformers", "lightning", "tensorboard"),
)


@contextlib.contextmanager
def needs_extra(extra: str, subject: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _MODULES_OF_EXTRAS:
            raise
        raise UsageError(f"{subject} needs the {extra} extra. Run: {install_line(extra)}") from None
