"""Reads a table as people save it: finds its header, delimiter and way of writing numbers."""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import itertools
import lzma
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from common.errors import Refusal
from common.names import match_name, name_key
from common.options import Spelling

MAX_COLUMNS = 20_000
DELIMITERS = ",;\t|"
MISSING = [
    "",
    "?",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
    "none",
    "nil",
    "-",
    "--",
    "–",
    "—",
    ".",
    "unknown",
    "missing",
]
PLAIN_NUMBER = r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)"
# T groups thousands, and D is the decimal mark.
_WRITTEN = r"[-+]?(([1-9]\d{0,2}(T\d{2,3})*T\d{3}|\d+)(D\d*)?|D\d+)([eE][-+]?\d+)?"
STYLES = {
    ".": _WRITTEN.replace("T", ",").replace("D", r"\."),
    ",": _WRITTEN.replace("T", r"\.").replace("D", ","),
}


DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_table(
    source: Path | pd.DataFrame,
    wanted: Sequence[str],
    verbatim: Sequence[str] = (),
    spelling: Spelling = Spelling(),
) -> pd.DataFrame:
    """Columns of trimmed text (floats stay floats in Parquet), with numbers respelled plainly.

    The `wanted` columns must exist, and take the caller's spelling. The `verbatim` ones are never
    numbers.
    """
    path, encoding = source if isinstance(source, Path) else Path("DataFrame"), spelling.encoding
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".npz"):
        raise Refusal(f"{path} is not a CSV, TSV or Parquet table; save it as one")
    try:
        if isinstance(source, pd.DataFrame):
            table = _as_floats_or_text(path, pa.Table.from_pandas(source, preserve_index=False))
        elif path.suffix.lower() in (".parquet", ".pq"):
            table = _read_parquet(path)
        else:
            table = _read_text(path, wanted, encoding)
    except UnicodeError as error:
        raise Refusal(
            f"{path} is not {encoding} text; name its encoding, as in --encoding cp1252 or utf-16"
        ) from error
    except (
        OSError,
        EOFError,
        LookupError,
        ValueError,
        pa.ArrowException,
        csv.Error,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
    ) as error:
        raise Refusal(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    columns = {}
    for position, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        values = (
            pc.utf8_trim_whitespace(column) if pa.types.is_string(column.type) else column
        ).to_pandas()
        if name.strip() in columns:
            raise Refusal(f"{path} has two columns named {name.strip()!r}")
        if name.strip() or not _is_blank(values).all():
            columns[name.strip() or f"unnamed {position + 1}"] = values
    frame = pd.DataFrame(columns)
    frame = frame.rename(
        columns={
            match_name(name, list(frame), f"column in {path.name} named"): name for name in wanted
        }
    )
    if clash := [name for name in wanted if name not in frame]:
        raise Refusal(f"the column {clash[0]!r} is named twice, in two spellings")
    frame = frame[~np.logical_and.reduce([_is_blank(column) for _, column in frame.items()])]
    if frame.empty:
        raise Refusal(f"{path} has a header but no rows")
    _respell_numbers(
        frame,
        [name for name in frame if name not in verbatim and frame[name].dtype != float],
        spelling.decimal,
    )
    return frame.reset_index(drop=True)


def _is_blank(column: pd.Series) -> pd.Series:
    return column.isna() if column.dtype == float else column == ""


def _check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise Refusal(
            f"{path} has {columns:,} columns; the limit is {MAX_COLUMNS:,}. Wider data can go in "
            f"an .npz"
        )


def _read_parquet(path: Path) -> pa.Table:
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    _check_width(path, len(file.schema_arrow))
    return _as_floats_or_text(path, file.read(use_threads=False))


def _as_floats_or_text(path: Path, table: pa.Table) -> pa.Table:
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
        if pa.types.is_timestamp(column.type):  # spelled as in a CSV
            column = pc.replace_substring_regex(
                column.cast(pa.string()), r"( 00:00:00)?(\.0+)?$", ""
            )
        try:
            floating = pa.types.is_floating(column.type)
            columns[name] = (
                column.cast(pa.float64()) if floating else column.cast(pa.string()).fill_null("")
            )
        except pa.ArrowException as error:
            raise Refusal(
                f"the column {name!r} of {path} holds {column.type}, not numbers or text"
            ) from error
    return pa.table(columns)


def _open_bytes(path: Path) -> Any:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            return archive.open(archive.namelist()[0])
    return DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb")


def _read_text(path: Path, wanted: Sequence[str], encoding: str) -> pa.Table:
    with _open_bytes(path) as raw:
        text = io.TextIOWrapper(raw, encoding).read().lstrip("\ufeff")
    delimiter, names, body_start = _find_header(text[:2_000_000], wanted)
    if not names:
        raise Refusal(f"{path} is empty")
    _check_width(path, len(names))
    ragged = []

    def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(delimiter + ' \t"'):
            ragged.append(row)
        return "error" if ragged else "skip"

    body = text[body_start:] + "\n"
    first = next(csv.reader(io.StringIO(body[:2_000_000].lstrip("\n")), delimiter=delimiter), [])
    if not "".join(
        first[len(names) :]
    ).strip():  # some programs end each row, but not the header, with a delimiter
        names += [""] * (len(first) - len(names))
    keys = [str(position) for position in range(len(names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise
        fields, start = ragged[0].actual_columns, ragged[0].text[:60]
        raise Refusal(
            f"{path}: the header has {len(names)} fields but this row has {fields}: {start!r}"
        ) from error
    if (
        len(table)
        and (last := table.columns[-1][-1].as_py()).endswith("\n")
        and not body.rstrip().endswith('"')
    ):
        raise Refusal(f"{path}: the quote before {last[:40]!r} is never closed")
    return table.rename_columns(names)


def _find_header(start: str, wanted: Sequence[str]) -> tuple[str, list[str], int]:
    """The delimiter, the names and where the rows begin.

    The header is the row that names the most wanted columns.
    """
    keys = {name_key(name) for name in wanted}
    lines = io.StringIO(start).readlines()
    csv.field_size_limit(max(len(start), csv.field_size_limit()))
    best: tuple[tuple[int, ...], str, list[str], int] = ((), ",", [], 0)
    for delimiter in DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [
            (row, reader.line_num) for row in itertools.islice(reader, 60) if "".join(row).strip()
        ]
        widths = Counter(len(row) for row, _ in rows)
        for row, line in rows:
            names = {name_key(cell) for cell in row} - {""}
            # Without a match, the first full row of a regular table: its names make the best
            # suggestions.
            rank = (
                len(keys & names),
                len(names) > 1,
                len(row) > 1,
                widths[len(row)] > len(rows) // 2,
                -line,
            )
            if rank > best[0]:
                best = (rank, delimiter, row, line)
    return best[1], best[2], sum(map(len, lines[: best[3]]))


def _bare(values: pd.Series) -> pd.Series:
    """Without currency and percent signs, digit spacing or an accountant's brackets and trailing
    minus.
    """
    values = values.str.replace("[$€£¥%'’\\s\u00a0\u202f]", "", regex=True).str.replace("−", "-")
    return values.str.replace(r"^\((.*)\)$", r"-\1", regex=True).str.replace(
        r"^(.*\d)-$", r"-\1", regex=True
    )


def _respell_numbers(frame: pd.DataFrame, names: list[str], decimal: str | None) -> None:
    """Rewrites 1.234,5 and $1,234.5 as 1234.5.

    A column that fits both styles follows the rest of the file.
    """
    evidence: dict[str, set[str]] = {}
    for name in names:
        values = _bare(frame[name].head(20_000).drop_duplicates())
        values = values[~values.str.lower().isin(MISSING)]
        point, comma = (values.str.fullmatch(style) for style in STYLES.values())
        if (point | comma).sum() > len(values) / 2:
            evidence[name] = {
                mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()
            }
    in_file = set().union(*evidence.values())
    for name, marks in evidence.items():
        column, marks = frame[name], {decimal} if decimal else marks or in_file
        if "," not in marks and not column.str.contains(r"[^\w.?+-]|\d-$").any():
            continue
        bare = _bare(column)
        commas = column[bare.str.fullmatch(r"[-+]?[\d.]*,[\d.,]+")]
        if len(marks) != 1 and len(commas):
            raise Refusal(
                f"in the column {name!r}, is the comma of {commas.iloc[0]!r} a decimal mark? Say "
                f"--decimal , or --decimal ."
            )
        mark = "," if marks == {","} else "."
        plain = bare.str.replace("." if mark == "," else ",", "").str.replace(",", ".")
        frame[name] = plain.where(bare.str.fullmatch(STYLES[mark]), column)


def as_text(column: pd.Series) -> pd.Series:
    if column.dtype != float:
        return column
    return (
        pa.array(column, from_pandas=True)
        .cast(pa.string())
        .fill_null("")
        .to_pandas()
        .set_axis(column.index)
    )


def as_names(column: pd.Series, form: str = "NFC") -> pd.Series:
    """Text in which values that look alike are alike, whatever their spaces or the encoding of
    their accents.
    """
    codes, distinct = pd.factorize(as_text(column))
    tidy = [" ".join(unicodedata.normalize(form, value).split()) for value in distinct]  # type: ignore[arg-type]
    return pd.Series(pd.array(tidy, dtype=str).take(codes), column.index)


def as_numbers(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The column as floats (NaN where it holds no number), and the cells that are neither numbers
    nor missing.
    """
    if column.dtype == float:
        return column, column[:0]
    is_number = column.str.fullmatch(PLAIN_NUMBER)
    numbers = pa.array(column.where(is_number)).cast(pa.float64()).to_numpy(zero_copy_only=False)
    others = column[~is_number]
    return pd.Series(numbers, column.index), others[~others.str.lower().isin(MISSING)]
