"""When two names are the same, and the order in which names come."""

from __future__ import annotations

import re
from typing import Any

from common.errors import Refusal, unknown


def name_key(name: str) -> str:
    """A name as people mean it: letter case, spaces and separators make no difference."""
    return re.sub(r"[\s_.-]+", "", name).casefold()


def natural_key(name: str) -> list[Any]:
    """Sorts 9 before 10."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def match_name(name: str, known: list[str], what: str) -> str:
    alike = (
        [name]
        if name in known
        else [option for option in known if name_key(option) == name_key(name)]
    )
    if len(alike) > 1:
        raise Refusal(f"{name!r} could mean {alike[0]!r} or {alike[1]!r}; spell it exactly")
    if not alike:
        raise unknown(what, name, known)
    return alike[0]
