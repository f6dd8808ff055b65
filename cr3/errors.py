"""The one error that a user is shown, and the one place where a command ends with it."""

import contextlib
import io
import sys
import traceback
from collections.abc import Iterator


class UserError(ValueError):
    """Something that the user can mend. The message names the file or the row, and the mend."""


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Goes around a command's main(). Any other exception is a bug, and keeps its traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # into a file or pipe, the locale's encoding may lack a character
            with contextlib.suppress(OSError):  # it seeks, which fails if a caller has turned a file into a pipe
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        yield
    except (UserError, OSError) as error:  # the system's own words, such as "Permission denied", and the file
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped: run the same command to continue")


def show(error: BaseException) -> None:
    """As it would be shown if the command ended with it."""
    if isinstance(error, UserError | OSError):
        print(f"\nerror: {error}", file=sys.stderr, flush=True)
    else:
        traceback.print_exception(error)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def blame(source: object) -> Iterator[None]:
    """An error inside is about this file or row."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}" if source else str(error)) from error
    except Exception as error:
        error.add_note(f"It came from {source}")
        raise
