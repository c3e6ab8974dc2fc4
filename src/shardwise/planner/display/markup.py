"""HTML and SVG in which all text is escaped, unless it was made here."""

import html

from shardwise._words import printable


class Markup(str):
    pass


def tag(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """In an attribute's name, a last underscore is dropped and the others are hyphens."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
        if value != ""
    )
    inner = "".join(each if isinstance(each, Markup) else html.escape(printable(each)) for each in children)
    return Markup(f"<{name}{written}>{inner}</{name}>")


def _value(value: str | float) -> str:
    return html.escape(printable(value)) if isinstance(value, str) else f"{round(value, 2):g}"
