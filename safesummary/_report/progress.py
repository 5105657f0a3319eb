"""Shows on standard error how far a read has come, once it has taken a while."""

from __future__ import annotations

import sys
import time


class Progress:
    def __init__(self, total: int) -> None:
        self.total = total
        self._done = 0
        self._interval = 0.2 if sys.stderr.isatty() else 10
        self._due = time.monotonic() + 2
        self._shown = False

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._shown and sys.stderr.isatty():
            print("\r" + " " * 60, end="\r", file=sys.stderr)

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._interval
            self._shown = True
            line = f"safesummary: read {self._done / 1e6:,.0f} of {self.total / 1e6:,.0f} MB"
            print(line, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
