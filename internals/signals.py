"""SIGTERM and Ctrl-C, put off until the run can save."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from internals.collectives import gather

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def catch_stop_signals() -> Callable[[], bool]:
    """Defer SIGTERM and Ctrl-C. Returns a collective that says whether any rank got one. A second Ctrl-C exits."""
    stop = threading.Event()

    def handle(number: int, frame: Any) -> None:
        stop.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def stopping() -> bool:
        return any(gather(stop.is_set(), "stopping()"))

    for number in STOP_SIGNALS:
        signal.signal(number, handle)
    return stopping


@contextlib.contextmanager
def handlers_restored() -> Iterator[None]:
    """Undoes a catch_stop_signals() inside it, for a caller that goes on."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
