"""Reads the files that users name."""

import json

from shuttle_ep.cli.common.errors import UsageError

UNREADABLE = "\ufffd"  # Stands in the text for each byte that is not Unicode.


def read_text(path: str, max_bytes: int, wanted: str, if_larger: str) -> str:
    """It stops at the limit, so that a huge or endless file is refused at once."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"{error.strerror}; give the path of {wanted}") from None
    if len(data) > max_bytes:
        raise UsageError(f"it is over {max_bytes >> 20} MiB{if_larger}")
    # UTF-8, -16 or -32, with or without a mark. A code page spoils only what is not ASCII, which
    # is mostly in titles and notes, so it is no reason to refuse the file.
    return data.decode(json.detect_encoding(data), "replace")
