"""Telling `torchrun --max-restarts` starting a command again from the user doing so."""

import os
import socket
from pathlib import Path

Launch = dict[str, str | None]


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
