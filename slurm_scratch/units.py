"""Sizes and times, as people type and read them. Parsers raise ValueError with a whole sentence.

Hooks import this and parse nothing, so each parser imports `re` for itself.
"""

import time

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?)"
_TIME_UNITS = {
    word: seconds
    for seconds, words in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for word in words.split()
}


def parse_size(text: str) -> int:
    """Bytes. As in Slurm, G, GB and GiB all count in 1024s. Only 0 needs no unit."""
    import re

    if text.strip() == "0":
        return 0
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgtp])(?:i?b?)|b)", text.strip(), re.IGNORECASE | re.ASCII)
    if not match:
        raise ValueError(f"'{text}' is not a size such as 100G or 512 MiB")
    power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1 << 10 * power))


def parse_share(text: str) -> int | float:
    """A size in bytes (int), or a percentage as a fraction (float). See `share_of`."""
    import re

    match = re.fullmatch(_NUMBER + r"\s*%", text.strip(), re.ASCII)
    if match and float(match[1]) <= 100:
        return float(match[1]) / 100
    try:
        return parse_size(text)
    except ValueError:
        raise ValueError(f"'{text}' is neither a size such as 100G nor a percentage up to 100%") from None


def share_of(share: int | float, total: int) -> int:
    """The bytes that a result of `parse_share` means on a disk of `total` bytes."""
    return int(share * total) if isinstance(share, float) else share


def parse_duration(text: str) -> float:
    """Seconds, from 90s, 1h30m, 3 days, or Slurm's MM:SS, HH:MM:SS and D-HH[:MM[:SS]].

    A bare number is refused: Slurm would read minutes where most other tools read seconds.
    """
    import re

    typed = text.strip().lower()
    if typed == "0":
        return 0
    if match := (
        re.fullmatch(r"(\d{1,6})-(\d\d?)(?::(\d\d?))?(?::(\d\d?))?", typed, re.ASCII)
        or re.fullmatch(r"()(?:(\d{1,6}):)?(\d{1,6}):(\d\d?)", typed, re.ASCII)
    ):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    term = _NUMBER + r"\s*([a-z]+)\s*"
    terms = re.findall(term, typed, re.ASCII)
    if not re.fullmatch(f"(?:{term})+", typed, re.ASCII) or any(unit not in _TIME_UNITS for _, unit in terms):
        raise ValueError(f"'{text}' is not a time such as 90s, 10m or 1-00:00:00")
    return sum(float(number) * _TIME_UNITS[unit] for number, unit in terms)


def format_size(size: float) -> str:
    """'512 B', '1.5 MiB', '147 GiB'."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if size < 1023.5 or unit == "PiB":
            break
        size /= 1024
    return f"{size:.{1 if size < 100 else 0}f}".removesuffix(".0") + f" {unit}"


def format_duration(seconds: float) -> str:
    """'0.4s', '12s', '3m 5s', '2d 4h': the two largest units."""
    if seconds < 9.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    left = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, _TIME_UNITS[unit])
        if count or parts:
            parts.append(f"{count}{unit}")
    return " ".join(part for part in parts[:2] if not part.startswith("0"))


def format_date(moment: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment or 0))
