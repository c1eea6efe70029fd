"""What every command shares: one-line errors, and checked values for flags and keywords alike."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from common.errors import Refusal, unknown


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise Refusal(message)

    def parse_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Every flag's value, for a call from Python: `p_sel=[0.5, 1]` is `--p-sel 0.5 1`."""
        values, actions = vars(self.parse_args([])), {one.dest: one for one in self._actions}
        for name, value in keywords.items():
            if name not in values:
                raise unknown("option", name, values)
            try:
                values[name] = values[name] if value is None else _check(actions[name], value)
            except argparse.ArgumentTypeError as error:
                raise Refusal(f"{name}: {error}") from error
        return values


def _check(action: argparse.Action, value: Any) -> Any:
    convert: Any = action.type or str
    several = isinstance(value, Iterable) and not isinstance(value, str)
    if action.nargs == "+":
        return [convert(str(one)) for one in (value if several else [value])]
    if several:
        raise argparse.ArgumentTypeError("it takes one value")
    return bool(value) if action.nargs == 0 else convert(str(value))


def run(main: Callable[[], None]) -> None:
    if sys.getfilesystemencoding() == "ascii":  # which would garble accents in the arguments
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    # Imports make a million lasting objects, which the collector would walk again and again.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale lacks
    try:
        main()
    except (Refusal, OSError, MemoryError) as error:
        sys.exit("error: " + (" ".join(str(error).split()) or "out of memory"))
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which is slow to import
            raise
        sys.exit("error: the GPU ran out of memory; free some, or lower --batch-size or --workers")
    except KeyboardInterrupt:
        print("\ninterrupted; the same command continues from here", file=sys.stderr)
        sys.exit(130)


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


def whole(low: int, high: float = math.inf) -> Callable[[str], int]:
    span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
    return number(int, lambda value: low <= value <= high, f"a whole number {span}")


def shard(text: str) -> tuple[int, int]:
    part, _, parts = text.partition("/")
    if not (part.isdecimal() and parts.isdecimal() and int(part) <= int(parts) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1, or 1 to N")
    return int(part) % int(parts), int(parts)


count, seed = whole(1), whole(0, 2**32 - 1)
positive = number(float, lambda value: value > 0, "a number above 0")
non_negative = number(float, lambda value: value >= 0, "a number of 0 or more")
probability = number(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")
fraction = number(float, lambda value: 0 < value <= 1, "a number above 0 and at most 1")
