"""How deployment work talks to the user, without knowing about terminals."""

from contextlib import AbstractContextManager
from typing import Protocol


class ProgressTask(Protocol):
    def advance(self, size: int) -> None:
        """Counts that many more bytes as done."""

    def say(self, line: str) -> None:
        """Shows what is happening now; the next line replaces it."""


class Ui(Protocol):
    def step(self, title: str, total_bytes: int | None = None) -> AbstractContextManager[ProgressTask]: ...

    def note(self, message: str) -> None: ...

    def confirm(self, question: str, *, unattended: bool = False, on_enter: bool = False) -> bool:
        """Returns the user's answer, or `unattended` if there is nobody to ask. A bare Enter means `on_enter`."""
