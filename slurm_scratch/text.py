"""Text for terminals and logs."""

import sys


def printable(text: object) -> str:
    """Escape whatever a terminal or a log would act on, and bytes that are not UTF-8."""
    return "".join(char if char.isprintable() else _escape(char) for char in str(text))


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def as_lines(message: str, hint: str | None = None) -> str:
    return f"scratch: {printable(message)}\n" + (f"  hint: {printable(hint)}\n" if hint else "")


def say(message: str, hint: str | None = None) -> None:
    """Tell the user something on stderr. A closed or full stderr never stops the work."""
    lines = as_lines(message, hint)
    try:
        sys.stderr.write(lines)
        sys.stderr.flush()
    except (OSError, ValueError):
        pass


def counted(number: int, noun: str) -> str:
    """'1 file', '2,000 files'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(heading: list[str], rows: list[list[str]]) -> str:
    """Aligned columns, with every cell made printable."""
    cells = [[printable(cell) for cell in row] for row in [heading, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def by_numbers(name: str) -> str:
    """A key that sorts n2 before n10."""
    import re

    return re.sub("[0-9]+", lambda digits: digits[0].zfill(10), name)
