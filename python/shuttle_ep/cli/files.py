"""Reads the files that users name."""

from shuttle_ep.cli.errors import UsageError


def read_at_most(path: str, most_bytes: int, wanted: str, if_larger: str) -> bytes:
    """It stops at the limit, so that a huge or endless file is refused at once."""
    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"{error.strerror}; give the path of {wanted}") from None
    if len(data) > most_bytes:
        raise UsageError(f"it is over {most_bytes >> 20} MiB{if_larger}")
    return data
