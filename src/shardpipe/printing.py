"""Data as text that is safe to print."""


def printable(text: str) -> str:
    """Escape what a terminal would act on or hide, such as ANSI codes and bidi overrides."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
