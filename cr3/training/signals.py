"""SIGTERM and Ctrl-C, put off until the run can save. And telling torchrun's restart of a run from the user's."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cr3.launch import Stopped

ASKED = threading.Event()  # this rank, to stop

Launch = dict[str, str | None]


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Inside, a signal only sets ASKED. A second Ctrl-C exits."""

    def handle(number: int, frame: Any) -> None:
        ASKED.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with contextlib.ExitStack() as undo:
        undo.callback(ASKED.clear)
        for number in (signal.SIGTERM, signal.SIGINT):
            undo.callback(signal.signal, number, signal.signal(number, handle))
        yield


def stop_if_asked() -> None:
    if ASKED.is_set():
        raise Stopped


def this_launch() -> Launch:
    """Each torchrun makes a log folder with a random name: FOLDER/attempt_N/RANK/error.json."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    agent = Path(error_file).parent.parent.parent.name if may_restart else None
    return {"host": socket.gethostname(), "agent": agent or None}


def is_restart(earlier: Launch, if_unsure: bool) -> bool:
    """Whether an earlier attempt of this very launch made that note. An attempt can also die before it makes one."""
    now = this_launch()
    if now["agent"] and earlier.get("host", now["host"]) == now["host"]:
        return earlier.get("agent") == now["agent"]
    has_restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return has_restarted and if_unsure  # rank 0 may have moved to another node
