"""The errors that a user sees: one line with the cause, then a hint."""

import os


class ScratchError(Exception):
    """Something failed. `hint`, when there is one, is the next step to try."""

    exit_status = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint


class UsageError(ScratchError):
    """The command line or the config is wrong, and nothing was done."""

    exit_status = 2


def explain(error: BaseException) -> str:
    """An error's cause in the words of our own messages: no errno, no class name."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    return str(error) or type(error).__name__


def explain_with_path(error: BaseException) -> str:
    path = getattr(error, "filename", None)
    return f"{os.fsdecode(path)}: {explain(error)}" if isinstance(path, str | bytes) else explain(error)
