"""Why the command stops, other than a library error."""


class UsageError(Exception):
    """The flags or an input file cannot be used. The text is "problem; remedy"."""


class WrongResultError(Exception):
    """A result differs from the reference, or the library breaks another promise."""


def quoted(text: str) -> str:
    """For a message, which a user's text of any length must not swamp."""
    shown = repr(text[:60])
    return shown if len(shown) <= 60 else f"{shown[:56]}...{shown[-1]}"
