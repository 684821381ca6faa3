"""Reads a rank's dump. Its text comes out as printable ASCII, and unknown fields are ignored."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from shuttle_ep import _native
from shuttle_ep.cli.common.errors import UsageError
from shuttle_ep.cli.common.files import read_text

_VERSION = 1
_MAX_BYTES = 8 << 20  # The dump of a rank among 1024 can take half a MiB.
_MAX_NUMBER = 2**64
_MAX_NAME, _MAX_MESSAGE = 80, 400
_REMEDY = "pass the file as Shuttle wrote it, or save the text of comm.dump() again"

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Call:
    name: str
    shape: dict[str, int | str]  # What all ranks must agree on.
    waited_us: dict[int, float]  # By peer.


@dataclass(frozen=True)
class Wait:
    rank: int
    call: str
    phase: str
    seconds: float


@dataclass(frozen=True)
class Fault:
    code: str
    culprit: int  # -1 if there is none.
    message: str


@dataclass(frozen=True)
class Dump:
    group: str
    rank: int
    ranks: int
    host: str
    pid: int
    time: float
    calls: dict[int, Call]  # By sequence number.
    waiting: list[Wait]
    masked: list[int]
    fault: Fault | None

    @property
    def last(self) -> int:
        """The sequence number of the last call, or -1."""
        return max(self.calls, default=-1)


def read_dump(path: str) -> Dump:
    try:
        return _dump(_Node(_document(path), ""))
    except UsageError as error:
        raise UsageError(f"{path!a}: {error}") from None


def _document(path: str) -> Any:
    if_larger = f", which no dump is; {_REMEDY}"
    text = read_text(path, _MAX_BYTES, "a dump, or of its folder", if_larger)
    try:
        document = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        location = f"line {error.lineno}, column {error.colno}"
        if error.msg == "Extra data":
            raise UsageError(
                f"more follows at {location}; give each dump a file to itself"
            ) from None
        raise UsageError(f"it is cut short or is not JSON at {location}; {_REMEDY}") from None
    except (ValueError, RecursionError):  # A number of thousands of digits, or endless brackets.
        document = None
    if not isinstance(document, dict) or "version" not in document:
        raise UsageError(f"it is not a dump of Shuttle's; {_REMEDY}")
    return document


@dataclass(frozen=True)
class _Node:
    """A value of the document, with its location for messages."""

    value: Any
    location: str

    def __getitem__(self, key: str) -> "_Node":
        members, location = self._as(dict, "an object"), f"{self.location}.{key}".removeprefix(".")
        if key not in members:
            raise UsageError(f"it lacks the field {location}; {_REMEDY}")
        return _Node(members[key], location)

    def elements(self) -> list["_Node"]:
        values = self._as(list, "a list")
        return [_Node(value, f"{self.location}[{index}]") for index, value in enumerate(values)]

    def by_rank(self, ranks: int) -> dict[int, "_Node"]:
        found = {}
        for key, value in self._as(dict, "an object").items():
            if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < ranks):
                raise self._wrong(f"keyed by ranks below {ranks}")
            found[int(key)] = _Node(value, f"{self.location}.{key}")
        return found

    def text(self, most: int = _MAX_NAME) -> str:
        escaped = self._as(str, "text")[: most + 1].encode("unicode_escape").decode()
        return escaped if len(escaped) <= most else f"{escaped[:most]}..."

    def integer(self, least: int = 0, most: int = _MAX_NUMBER) -> int:
        if (
            type(self.value) not in (int, float)
            or not least <= self.value <= most
            or self.value % 1
        ):
            bounds = f"of {least} or more" if most == _MAX_NUMBER else f"from {least} to {most}"
            raise self._wrong(f"a whole number {bounds}")
        return int(self.value)

    def number(self) -> float:
        if type(self.value) not in (int, float) or not 0 <= self.value <= _MAX_NUMBER:
            raise self._wrong("a number of 0 or more")
        return float(self.value)

    def _as(self, kind: type[_Value], description: str) -> _Value:
        if not isinstance(self.value, kind):
            raise self._wrong(description)
        return self.value

    def _wrong(self, wanted: str) -> UsageError:
        return UsageError(f"its field {self.location} is not {wanted}; {_REMEDY}")


def _dump(root: _Node) -> Dump:
    version = root["version"].integer(1)
    if version > _VERSION:
        raise UsageError(
            f"it has version {version} and this release reads up to {_VERSION}; inspect it with"
            " the release of shuttle-ep that wrote it, or a later one"
        )
    ranks, fault = root["ranks"].integer(1, _native.MAX_RANKS), root["fault"]
    return Dump(
        root["group"].text(),
        root["rank"].integer(0, ranks - 1),
        ranks,
        root["host"].text(),
        root["pid"].integer(),
        root["time"].number(),
        {call["sequence"].integer(): _call(call, ranks) for call in root["calls"].elements()},
        [_wait(wait, ranks) for wait in root["waiting"].elements()],
        [rank.integer(0, ranks - 1) for rank in root["masked"].elements()],
        None if fault.value is None else _fault(fault, ranks),
    )


def _call(call: _Node, ranks: int) -> Call:
    name = call["call"].text()
    shape: dict[str, int | str] = {
        "hidden": call["hidden"].integer(),
        "dtype": call["dtype"].text(),
        "experts": call["experts"].integer(),
        "topk": call["topk"].integer(),
    }
    if name in ("plan", "balance") and shape["hidden"] == 0:  # It was not shown the rows.
        del shape["hidden"], shape["dtype"]
    waits = call["waited_us"].by_rank(ranks) if "waited_us" in call.value else {}
    return Call(name, shape, {peer: wait.number() for peer, wait in waits.items()})


def _wait(wait: _Node, ranks: int) -> Wait:
    rank = wait["rank"].integer(0, ranks - 1)
    return Wait(rank, wait["call"].text(), wait["phase"].text(), wait["seconds"].number())


def _fault(fault: _Node, ranks: int) -> Fault:
    culprit = fault["culprit"].integer(-1, ranks - 1)
    return Fault(fault["code"].text(), culprit, fault["message"].text(_MAX_MESSAGE))
