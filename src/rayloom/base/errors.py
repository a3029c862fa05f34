"""The one exception for mistakes that a user can mend."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class RayloomError(Exception):
    """A mistake that the user can mend. It names the file, the cause and the remedy in a line or two.

    Like any message, it writes an option as Python's keyword, in backticks and with its equals sign. The command line
    prints that as a flag, and exits with 2.
    """


class NoSurfaceError(RayloomError):
    """The model has nothing solid where something was asked for."""


@contextmanager
def explained(subject: object, remedy: str = "") -> Iterator[None]:
    """Turn a failed pydantic validation into a `RayloomError` about `subject` that names the first bad value."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = ": ".join(filter(None, [str(subject), place, first["msg"].removeprefix("Value error, ")]))
        raise RayloomError(f"{cause}. {remedy}".strip()) from None
