"""Quantities as they appear in messages."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,} to {last:,}"


def counted_span(first: int, last: int, noun: str) -> str:
    return counted(first, noun) if first == last else f"{span(first, last)} {noun}s"


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def format_duration(seconds: float) -> str:
    minutes, second = divmod(round(max(seconds, 0)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{days}d {hour}h {minute:02}m" if days else f"{hour}:{minute:02}:{second:02}"
