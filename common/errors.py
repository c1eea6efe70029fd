"""The one exception that users see, and help in wording it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any


class Refusal(Exception):
    """Bad input, or a failure that the user can fix. A command prints only its message."""


def unknown(what: str, name: str, known: Iterable[str]) -> Refusal:
    options = list(known)
    nearest = difflib.get_close_matches(name, options, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"there are {few(options)}"
    return Refusal(f"no {what} {name!r}; {hint}")


def few(names: Iterable[Any], most: int = 12) -> str:
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest
