"""Ctrl-C, SIGTERM and a closed terminal: each stops a run where it can still save its last whole step."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
STOP = SimpleNamespace(asked=False, at_once=False)  # no Event: a handler must not wait for a lock


def handle(number: int, frame: Any) -> None:
    STOP.asked = True
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if STOP.at_once:
        STOP.at_once = False
        raise KeyboardInterrupt


def hold_back_sigterm(held: bool) -> None:
    how = signal.SIG_BLOCK if held else signal.SIG_UNBLOCK  # type: ignore[attr-defined]
    signal.pthread_sigmask(how, [signal.SIGTERM])  # type: ignore[attr-defined]


def free_forked_worker() -> None:
    """A reward's worker must end when its pool ends it, even if that signal came while it was being forked."""
    for number in SIGNALS:
        if signal.getsignal(number) is handle:
            signal.signal(number, signal.SIG_DFL)
    hold_back_sigterm(False)


if hasattr(os, "register_at_fork"):  # Windows has no fork, and so needs none of this
    os.register_at_fork(
        before=lambda: hold_back_sigterm(True),
        after_in_parent=lambda: hold_back_sigterm(False),
        after_in_child=free_forked_worker,
    )


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Inside, a signal waits for stop_if_asked() or interruptible(). A second Ctrl-C exits."""
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, STOP, "asked", False)
        for number in SIGNALS:
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                undo.callback(signal.signal, number, signal.signal(number, handle))
        undo.enter_context(contextlib.redirect_stdout(Unbreakable(sys.stdout)))  # type: ignore[type-var]
        undo.enter_context(contextlib.redirect_stderr(Unbreakable(sys.stderr)))  # type: ignore[type-var]
        yield


def stop_if_asked() -> None:
    if STOP.asked:
        raise KeyboardInterrupt


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Around slow work that changes no weight and waits for no rank: torchrun kills 30 seconds after a signal."""
    stop_if_asked()
    STOP.at_once = True
    try:
        yield
    finally:
        STOP.at_once = False


class Unbreakable:
    """An output stream that outlives its reader, such as the `tee` that the same Ctrl-C has ended."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
