"""Takes out of a report's texts what would tell whose machines these are."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Iterable
from typing import Any

_REPORTED = ("SHUTTLE_", "FI_", "NVSHMEM_", "NCCL_")
_PRIVATE_VARIABLE = re.compile(r"(DIR|HOME|PATH|FILE|ADDR|ADDRESS|HOST|ID|KEY|TOKEN|SECRET|URL)$")
_HEX = "[0-9a-fA-F]"
_SYSTEM = r"(?!/(?:sys|proc|dev(?!/shm))/)"  # Remedies name these, and they are the same anywhere.
_PATTERNS = [
    (re.compile(pattern), stand_in)
    for pattern, stand_in in (
        (r"\b\w+://[^\s'\"]+", "<address>"),
        (rf"(?<=['\"]){_SYSTEM}~?/[^'\"\n]*(?=['\"])", "<path>"),
        (rf"(?<![\w/]){_SYSTEM}(?:~[\w.-]*|\.\.?)?/[^\s'\",;:()\[\]]+", "<path>"),
        (r"(?<![\w/.+-])[\w.+-]+(?:/[\w.+-]+)+\.[a-z]\w*", "<path>"),
        (rf"(?:GPU-|MIG-)?{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", "<uuid>"),
        (rf"(?:GPU|MIG)-{_HEX}[-0-9a-fA-F]*\b", "<uuid>"),  # CUDA takes the start of one too.
        (r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?", "<address>"),
        # IPv6, InfiniBand, MAC and PCI addresses, and interfaces that are named after theirs.
        (rf"(?<!\w){_HEX}{{0,8}}(?::{_HEX}{{0,4}}){{2,}}(?:\.\d)?(?:%\w+)?(?!\w)", "<address>"),
        (rf"\b(?:enx|wlx|ibx|rocex|0x){_HEX}{{12,}}\b", "<address>"),
    )
]

Names = dict[str, str]  # What each is: "host", "user", "path" or "value".


def local_names() -> Names:
    """What no pattern could find. No name server is asked, since that can take minutes."""
    names = {
        value: "value"
        for name, value in os.environ.items()
        if name.startswith(_REPORTED) and _PRIVATE_VARIABLE.search(name) and not value.isdecimal()
    }
    with contextlib.suppress(OSError):
        names[os.getcwd()] = "path"
    names[os.path.expanduser("~")] = "path"
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "user"
    names[socket.gethostname().partition(".")[0]] = "host"
    master = os.environ.get("MASTER_ADDR", "")
    if not re.fullmatch(r"localhost|[\d.]*|.*:.*", master):  # The patterns find addresses.
        names[master.partition(".")[0]] = "host"
    return {name: kind for name, kind in names.items() if name.strip("/. ")}


class Redactor:
    def __init__(self, everyones: Iterable[Names]) -> None:
        kinds = {name: kind for names in everyones for name, kind in names.items()}
        hosts = [name for name, kind in kinds.items() if kind == "host"]
        self._stand_ins = {name: f"<{kind}>" for name, kind in kinds.items()}
        self._stand_ins |= {name: f"<host {number}>" for number, name in enumerate(hosts)}
        longest_first = sorted(kinds, key=len, reverse=True)
        self._wholes = _any_of(name for name in longest_first if kinds[name] in ("path", "value"))
        self._words = _any_of(name for name in longest_first if kinds[name] in ("host", "user"))

    def text(self, text: str) -> str:
        # Known paths may hold spaces, at which a pattern would stop.
        text = re.sub(rf"(?<![\w/])({self._wholes})(?:/[^\s'\",;:()]*)?(?!\w)", self._replace, text)
        for pattern, stand_in in _PATTERNS:
            text = pattern.sub(stand_in, text)
        # A host's domain goes with it. A stand-in stays, even if a user has its name.
        word = rf"(?<![^\W_])(?<!<(?=(?:host \d+|path|value|uuid|address)>))({self._words})"
        return re.sub(rf"{word}(?:\.[\w-]+)*(?![^\W_])", self._replace, text)

    def json(self, value: Any) -> Any:
        """Keys are the report's own, and stay."""
        if isinstance(value, dict):
            return {key: self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _replace(self, match: re.Match[str]) -> str:
        return self._stand_ins[match[1]]


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, names)) or "(?!)"
