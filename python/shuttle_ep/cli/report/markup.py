"""Builds HTML and SVG. Any string that did not come from here is text, and is escaped."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """What needs no escaping."""


def printable(text: str) -> str:
    """Neither a terminal nor a browser may act on it, as on a mark that reverses the text."""
    return "".join(one if one.isprintable() or one == "\n" else ascii(one)[1:-1] for one in text)


def tag(name: str, *children: str, **attributes: str | float) -> Markup:
    """`name` may end in classes, as in "td.number". An attribute's `_` stands for `-`."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    listed = "".join(
        f' {key.replace("_", "-")}="{_escape(value if isinstance(value, str) else f"{value:.5g}")}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{listed}>{''.join(map(_escape, children))}</{name}>")


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], texts: int = 1) -> Markup:
    """The first `texts` columns hold text, and the others numbers."""

    def row(cell: str, values: Sequence[str]) -> Markup:
        kinds = (cell if index < texts else f"{cell}.number" for index in range(len(values)))
        return tag("tr", *map(tag, kinds, values))

    head, body = tag("thead", row("th", columns)), tag("tbody", *(row("td", one) for one in rows))
    return tag("div.table", tag("table", head, body))


def _escape(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))
