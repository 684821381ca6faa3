"""Shuttle's exception."""


class Error(RuntimeError):
    """A call failed. The message gives the rank, the cause and the remedy.

    Attributes:
        code: "invalid_argument", "bad_expert_id", "mismatch", "capacity", "timeout", "system" or
            "aborted".
        culprit: The rank at fault, which need not be the one that raises; -1 if there is none.
    """

    # The class that was made pending, if it came that way. A slot is left out of a pickle.
    __slots__ = ("_raiser",)
    _raiser: type["Error"]

    def __init__(self, message: str, code: str = "system", culprit: int = -1) -> None:
        super().__init__(message)
        self.code = code
        self.culprit = culprit


def invalid_argument(rank: int, activity: str, problem: str) -> Error:
    """For a mistake in something local, of which peers need not be told."""
    return Error(f"shuttle: rank {rank}: {activity}: {problem}", "invalid_argument", rank)


class BadArgumentError(Exception):
    """A check failed with "problem; remedy". `Engine.refusal` makes it an Error."""
