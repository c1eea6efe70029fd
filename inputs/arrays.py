"""A user's .npz file or dict of arrays."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from common.errors import Refusal
from inputs.cells import spread
from methods import Array

MAX_BYTES = 32 * 10**9


def read(
    source: Path | Mapping[str, Any], needed: Sequence[str] = (), optional: Sequence[str] = ()
) -> tuple[Array, pd.DataFrame]:
    """x in a type that models take, and the other named arrays as the columns of a table."""
    where = str(source) if isinstance(source, Path) else "the arrays"
    names = ["x", *needed, *optional]
    try:
        held = _load(source, names) if isinstance(source, Path) else source
        arrays = {name: np.asarray(held[name]) for name in names if name in held}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Refusal(f"cannot read {where} as an .npz of numbers and strings: {error}") from error
    for name in ("x", *needed):
        if name not in arrays:
            raise Refusal(f"there is no array {name!r} in {where}")

    x = _inputs(arrays.pop("x"), where)
    for name, values in arrays.items():
        if values.shape not in ((len(x),), (len(x), 1)):
            raise Refusal(f"{name} in {where} has shape {values.shape}, but x has {len(x)} rows")
    columns = {name: _column(values.ravel()) for name, values in arrays.items()}
    return x, pd.DataFrame(columns, pd.RangeIndex(len(x)))


def _load(path: Path, names: list[str]) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:  # or numpy would try another file as a pickle
        size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise Refusal(f"{path} unpacks to more than the limit of {MAX_BYTES / 1e9:g} GB")
    with np.load(path) as arrays:
        return {name: arrays[name] for name in names if name in arrays}


def _inputs(x: Array, where: str) -> Array:
    if x.ndim not in (2, 4) or x.dtype.kind not in "biuf" or not x.size:
        raise Refusal(
            f"x in {where} must be numbers, n x d or n x channels x h x w, not {x.dtype} of shape "
            f"{x.shape}"
        )
    if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] > 4:
        raise Refusal(
            f"x in {where} has shape {x.shape}, with channels last; save x.transpose(0, 3, 1, 2)"
        )
    if x.ndim == 4 and x.dtype == np.uint8:
        return x
    with np.errstate(over="ignore", invalid="ignore"):
        x = np.ascontiguousarray(x, np.float32)
        finite = np.isfinite(x.reshape(len(x), -1).sum(axis=1))
    if not finite.all():
        raise Refusal(f"x in {where} is NaN, infinite or too large in row {finite.argmin()}")
    return x


def _column(values: Array) -> pd.Series:
    """As text, in which NaN and None are empty."""
    codes, distinct = pd.factorize(values)
    spelled = [one.decode() if isinstance(one, bytes) else str(one) for one in distinct]
    return spread(spelled, codes, pd.RangeIndex(len(codes))).str.strip()
