"""When two names or two values are the same, and the order in which they come."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from common.errors import Refusal, unknown

# A comma before exactly three digits may group thousands, so it is no decimal mark here.
NUMBER = re.compile(r"([-+]?)0*(\d+)(?:(?:\.|,(?!\d{3}$))(\d*))?")
INVISIBLE = re.compile(r"[\x00\xad\u200b\u200e\u200f\u2060\ufeff]")
TRUTH = {"true": "1", "false": "0"}


def name_key(name: str) -> str:
    """A column's name as people mean it: letter case, spaces and separators make no difference."""
    return re.sub(r"[\s_.-]+", "", _folded(name))


def value_key(value: str) -> str:
    """Two cells of a column are one value if their keys are equal.

    Letter case, spacing and the encoding of accents make no difference. Nor does what a
    spreadsheet changes when it saves: 02134 is 2134, 3.0 is 3, and True is 1.
    """
    text = _folded(value)
    if not (number := NUMBER.fullmatch(text)):
        return TRUTH.get(text, text)
    sign, whole, fraction = number.groups("")
    return sign.strip("+") + whole + (f".{fraction}" if fraction.strip("0") else "")


def _folded(text: str) -> str:
    visible = INVISIBLE.sub("", text)
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def _amount(value: str) -> str:
    """$1,000.50 as 1000.5. It is a last resort, as the versions 3.1 and 3.10 are two values."""
    key = value_key(value)
    bare = re.sub(r"[$€£¥%\s]|,(?=\d{3}\b)", "", key)
    if not NUMBER.fullmatch(bare):
        return key
    return re.sub(r"(\.\d*[1-9])0+$", r"\1", value_key(bare))


def find_values(values: Sequence[str], known: Sequence[str]) -> list[int]:
    """The place of each value among the known ones, or -1. The closest spelling wins."""
    places = [-1] * len(values)
    for key in (str, _folded, value_key, _amount):
        if -1 not in places:
            break
        place_of = {key(known[place]): place for place in reversed(range(len(known)))}
        places = [
            place if place >= 0 else place_of.get(key(value), -1)
            for value, place in zip(values, places, strict=True)
        ]
    return places


def match_value(value: str, known: Sequence[str], what: str) -> str:
    """The known class or domain that a flag names."""
    (place,) = find_values([value], known)
    if place >= 0:
        return known[place]
    if re.search(r"\d", value):  # separators matter among digits: 1.0 is not 10
        raise unknown(what, value, known)
    return match_name(value, list(known), what)


def match_name(name: str, known: list[str], what: str) -> str:
    if name in known:
        return name
    key = name_key(name)
    alike = [option for option in known if name_key(option) == key]
    if len(alike) > 1:
        raise Refusal(f"{name!r} could mean {alike[0]!r} or {alike[1]!r}; spell it exactly")
    if not alike:
        raise unknown(what, name, known)
    return alike[0]


def natural_key(name: str) -> list[Any]:
    """Sorts 9 before 10."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]
