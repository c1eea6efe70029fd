"""What every command shares: one-line errors and checked flag values."""

from __future__ import annotations

import argparse
import atexit
import difflib
import gc
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn


class Refusal(Exception):
    """Bad input or a failure the user can fix. Its message is all that they see."""


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise Refusal(message)


def run(main: Callable[[], None]) -> None:
    # Imports make a million lasting objects, which the collector would walk again and again, and once more at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        main()
    except (Refusal, OSError, MemoryError) as error:
        sys.exit("error: " + (" ".join(str(error).split()) or "out of memory"))
    except KeyboardInterrupt:
        print("\ninterrupted; the same command continues from here", file=sys.stderr)
        sys.exit(130)


def unknown(what: str, name: str, known: Iterable[str]) -> Refusal:
    options = list(known)
    nearest = difflib.get_close_matches(name, options, n=1, cutoff=0.5)
    return Refusal(f"no {what} {name!r}; " + (f"did you mean {nearest[0]!r}?" if nearest else f"there are {few(options)}"))


def few(names: Iterable[Any], most: int = 12) -> str:
    shown = [str(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def choice(what: str, options: Iterable[str]) -> dict[str, Any]:
    """Keywords for add_argument: like `choices`, but a typo gets the nearest name."""
    known = list(options)

    def check(text: str) -> str:
        if text not in known:
            raise unknown(what, text, known)
        return text

    return {"type": check, "choices": known}


def number(kind: type, allowed: Callable[[float], bool], wanted: str) -> Callable[[str], Any]:
    def check(text: str) -> Any:
        try:
            if math.isfinite(value := kind(text)) and allowed(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return check


count = number(int, lambda value: value >= 1, "a whole number of 1 or more")
seed = number(int, lambda value: 0 <= value < 2**32, "a whole number from 0 to 4294967295")
positive = number(float, lambda value: value > 0, "a number above 0")
non_negative = number(float, lambda value: value >= 0, "a number of 0 or more")
probability = number(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")
fraction = number(float, lambda value: 0 < value <= 1, "a number above 0 and at most 1")


def mean_and_spread(scores: Any) -> str:
    """A pandas column of scores in percent, with its standard deviation if there are several."""
    if not scores.count():
        return "-"
    return f"{100 * scores.mean():.1f}" + (f" ± {100 * scores.std():.1f}" if scores.count() > 1 else "")


def plain_table(rows: list[dict[str, Any]]) -> str:
    """Columns aligned for a terminal. Empty ones are left out."""
    columns = [[name, *(str(row[name]) for row in rows)] for name in rows[0] if any(row[name] != "" for row in rows)]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
