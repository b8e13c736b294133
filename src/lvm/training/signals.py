"""Ctrl-C and SIGTERM, held back until the run is saved."""

import signal
import sys
import threading
import time
from typing import Any, Self


class Interrupted(BaseException):
    """A signal is waiting to be delivered."""


class HeldSignals:
    """Holds SIGINT and SIGTERM during a block, then delivers the one that came. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._since = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.pending is None or isinstance(error, OSError | KeyboardInterrupt):  # a failed save must be seen
            return
        if self._previous.get(self.pending, signal.default_int_handler) is not signal.default_int_handler:
            sys.stdout.flush()  # the default action ends the process on the spot
            signal.raise_signal(self.pending)
        # Even if the caller's handler returns, half a run must not pass for a whole one.
        raise (KeyboardInterrupt() if self.pending == signal.SIGINT else SystemExit(128 + self.pending)) from None

    def _hold(self, number: int, frame: Any) -> None:
        if self.pending is None:
            self.pending, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > 0.5:  # launchers pass one Ctrl-C on twice
            raise KeyboardInterrupt
