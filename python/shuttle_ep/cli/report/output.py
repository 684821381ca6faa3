"""Writes the report's files, each either whole or not at all."""

import contextlib
import os
import secrets
import stat
from pathlib import Path

from shuttle_ep.cli.common.errors import UsageError

_SUFFIXES = (".html", ".htm")


def paths_for(page: str) -> tuple[str, str]:
    """Of the page and of the JSON."""
    stem, suffix = os.path.splitext(page)
    if suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--output is {page!a}; name a file that ends in .html")
    return page, f"{stem}.json"


def expect_writable(path: str) -> None:
    """It leaves an existing file as it is."""
    try:
        _write_beside(Path(os.path.realpath(path)), "").unlink()
    except OSError as error:
        raise UsageError(unwritable(path, error)) from None


def unwritable(path: str, error: OSError) -> str:
    return f"cannot write {path!a}: {error.strerror}; give --output a file that can be written"


def write_all(texts: dict[str, str]) -> None:
    """By path. No file is replaced until all texts are on the disk."""
    with contextlib.ExitStack() as stack:
        drafts = {}
        for path, text in texts.items():
            target = Path(os.path.realpath(path))  # A link stays one.
            drafts[target] = _write_beside(target, text)
            stack.callback(drafts[target].unlink, missing_ok=True)
        for target, draft in drafts.items():
            draft.replace(target)


def _write_beside(target: Path, text: str) -> Path:
    """Gives a new file, which has the target's permissions if there is one."""
    mode = None
    with contextlib.suppress(FileNotFoundError):
        mode = target.stat().st_mode
        if not stat.S_ISREG(mode):
            raise OSError(0, "It is not a regular file")
        os.close(os.open(target, os.O_WRONLY))  # Renaming would not respect a read-only file.
    draft = target.with_name(f".shuttle-report-{secrets.token_hex(8)}")
    with open(draft, "x", encoding="utf-8") as file:
        try:
            if mode is not None:
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            draft.unlink()
            raise
    return draft
