"""Reads a table as people save it: finds its header, its delimiter and its rows."""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import itertools
import lzma
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from common.errors import Refusal
from common.names import match_name, name_key
from inputs.cells import TEXT
from methods import Array

MAX_COLUMNS, MAX_BYTES = 20_000, 2 * 10**9
DELIMITERS = ",;\t|"
HEADER_ROWS, HEADER_CHARACTERS = 60, 2_000_000  # within which the header is looked for
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
UNREADABLE = (
    *(OSError, EOFError, LookupError, ValueError, csv.Error, pa.ArrowException),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
)


class Cells(NamedTuple):
    """Columns of trimmed text, or of floats where the format has them."""

    columns: dict[str, pa.Array]
    index: pd.Index  # each row's place under the header, from 0. Empty rows count

    def series(self, name: str) -> pd.Series:
        column = self.columns[name]
        if column.type == pa.float64():
            return pd.Series(column.to_numpy(zero_copy_only=False), self.index, name=name)
        return pd.Series(pd.array(column, TEXT), self.index, name=name, copy=False)

    def frame(self, names: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame({name: self.series(name) for name in names}, self.index)

    def head(self, rows: int) -> Cells:
        columns = {name: column[:rows] for name, column in self.columns.items()}
        return Cells(columns, self.index[:rows])


def read_table(source: Path, wanted: Sequence[str]) -> pd.DataFrame:
    """The wanted columns of a benchmark's table, all as they are written."""
    return read_cells(source, wanted).frame(wanted).reset_index(drop=True)


def read_cells(
    source: Path | pd.DataFrame,
    wanted: Sequence[str],
    encoding: str = "utf-8",
    every_row: bool = False,
) -> Cells:
    """All columns. The `wanted` ones must exist, and take the caller's spelling.

    Empty rows are left out. With `every_row` they stay where they cannot be mere layout: in a
    DataFrame, in Parquet, and in a table of one column.
    """
    path = source if isinstance(source, Path) else Path("DataFrame")
    suffix, places = path.suffix.lower(), None
    has_layout = isinstance(source, Path) and suffix not in (".parquet", ".pq")
    try:
        if isinstance(source, pd.DataFrame):
            table = _from_frame(source)
        elif not has_layout:
            table = _read_parquet(path)
        elif suffix in WORKBOOKS:
            table = _read_workbook(path, wanted)
        elif suffix == ".npz":
            raise Refusal(f"{path} holds arrays, and a table is needed")
        else:
            table, places = _read_text(path, wanted, encoding)
    except UnicodeError as error:
        raise Refusal(
            f"{path} is not {encoding} text; name its encoding, as in --encoding cp1252 or utf-16"
        ) from error
    except UNREADABLE as error:
        raise Refusal(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    _check_width(path, table.num_columns)

    columns = _named_columns(path, table, wanted)
    index = pd.Index(np.arange(len(table)) if places is None else places)
    filled = np.full(len(table), every_row and (len(columns) == 1 or not has_layout))
    for column in columns.values():
        if filled.all():
            break
        filled |= _is_filled(column)
    if not filled.any():
        raise Refusal(f"{path} has a header but no rows")
    if not filled.all():
        kept = pa.array(filled)
        columns = {name: column.filter(kept) for name, column in columns.items()}
    return Cells(columns, index[filled])


def _named_columns(path: Path, table: pa.Table, wanted: Sequence[str]) -> dict[str, pa.Array]:
    columns = {}
    for position, (name, chunks) in enumerate(zip(table.column_names, table.columns, strict=True)):
        column = _floats_or_text(chunks, name, path)
        if name.strip() in columns:
            raise Refusal(f"{path} has two columns named {name.strip()!r}")
        if name.strip() or _is_filled(column).any():
            columns[name.strip() or f"unnamed {position + 1}"] = column

    by_key: dict[str, list[str]] = {}
    for name in columns:
        by_key.setdefault(name_key(name), []).append(name)
    spelled: dict[str, str] = {}
    for name in wanted:
        alike = by_key.get(name_key(name)) or list(columns)
        found = match_name(name, alike, f"column in {path.name} named")
        if spelled.setdefault(found, name) != name:
            raise Refusal(f"the column {found!r} is named twice, in two spellings")
    return {spelled.get(name, name): column for name, column in columns.items()}


def _floats_or_text(chunks: pa.ChunkedArray, name: str, path: Path) -> pa.Array:
    column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    if pa.types.is_floating(column.type):
        return column.cast(pa.float64())
    try:
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
        if column.type != pa.large_string():
            column = column.cast(pa.large_string())
    except pa.ArrowException as error:
        raise Refusal(
            f"the column {name!r} of {path} holds {column.type}, not numbers or text"
        ) from error
    return pc.utf8_trim_whitespace(column.fill_null("") if column.null_count else column)


def _is_filled(column: pa.Array) -> Array:
    if column.type == pa.float64():
        return ~np.isnan(column.to_numpy(zero_copy_only=False))
    return pc.binary_length(column).to_numpy() > 0


def _check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise Refusal(
            f"{path} has {columns:,} columns; the limit is {MAX_COLUMNS:,}. Wider data can go in "
            f"an .npz"
        )


def _too_large(path: Path) -> Refusal:
    return Refusal(f"{path} holds more than the limit of {MAX_BYTES / 1e9:g} GB when unpacked")


def _from_frame(frame: pd.DataFrame) -> pa.Table:
    def convert(column: pd.Series) -> pa.Array:
        try:
            return pa.array(column, from_pandas=True)
        except pa.ArrowException:  # numbers and words in one column
            return pa.array(column.astype(str))

    columns = [convert(column) for _, column in frame.items()]
    return pa.table(columns, names=[str(name) for name in frame])


def _read_parquet(path: Path) -> pa.Table:
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    _check_width(path, len(file.schema_arrow))
    about = file.metadata
    stored = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    if max(stored, 2 * about.num_rows * about.num_columns) > MAX_BYTES:  # a CSV's least per cell
        raise _too_large(path)
    return file.read(use_threads=False)


def _read_workbook(path: Path, wanted: Sequence[str]) -> pa.Table:
    """The sheet whose header names the most wanted columns."""
    from python_calamine import CalamineError

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise _too_large(path)
    try:
        sheets = pd.read_excel(
            path, None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    except CalamineError as error:
        raise ValueError(error) from error
    headers = [
        (*_best_header(sheet[:HEADER_ROWS].astype(str).to_numpy().tolist(), wanted), sheet)
        for sheet in sheets.values()
    ]
    rank, row, sheet = max(headers, key=lambda header: header[0][:1])
    if not rank:
        raise Refusal(f"{path} is empty")

    def convert(column: pd.Series) -> pa.Array:
        """Fractions stay floats, whose decimal mark is beyond doubt."""
        kinds = set(map(type, column[column != ""]))
        if kinds - {int} == {float}:
            return pa.array(column.mask(column == "").astype(float))
        return pa.array(column.astype(str).str.removesuffix(" 00:00:00"))

    columns = [convert(column) for _, column in sheet[row + 1 :].items()]
    return pa.table(columns, names=[str(name) for name in sheet.iloc[row]])


def _open_bytes(path: Path) -> Any:
    if path.suffix.lower() != ".zip":
        return DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb")
    with zipfile.ZipFile(path) as archive:
        return archive.open(max(archive.infolist(), key=lambda member: member.file_size))


def _read_text(path: Path, wanted: Sequence[str], encoding: str) -> tuple[pa.Table, Array]:
    """The table, and the place of each of its rows."""
    with _open_bytes(path) as raw:
        if raw.seekable():
            raw.seek(MAX_BYTES)  # unpacks without keeping anything
            if raw.read(1):
                raise _too_large(path)
            raw.seek(0)
        text = io.TextIOWrapper(raw, encoding).read().lstrip("\ufeff")
    delimiter, names, body_start = _find_header(text[:HEADER_CHARACTERS], wanted)
    if not names:
        raise Refusal(f"{path} is empty")
    _check_width(path, len(names))
    body = text[body_start:].rstrip("\n") + "\n"
    del text

    # Some programs end each row, but not the header, with a delimiter.
    start = io.StringIO(body[:HEADER_CHARACTERS].lstrip("\n"))
    surplus = next(csv.reader(start, delimiter=delimiter), [])[len(names) :]
    if not "".join(surplus).strip():
        names += [""] * len(surplus)
    table, places = _parse(path, body, delimiter, len(names))
    last = table.columns[-1][-1].as_py() if len(table) else ""
    if last.endswith("\n") and not body.endswith('"\n'):
        raise Refusal(f"{path}: the quote before {last[:40]!r} is never closed")
    return table.rename_columns(names), places


def _parse(path: Path, body: str, delimiter: str, width: int) -> tuple[pa.Table, Array]:
    ragged, skipped = [], []

    def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(delimiter + ' \t"'):
            ragged.append(row)
            return "error"
        skipped.append(row.number - 1)
        return "skip"

    keys = [str(position) for position in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise
        fields, start = ragged[0].actual_columns, ragged[0].text[:60]
        raise Refusal(
            f"{path}: the header has {width} fields but this row has {fields}: {start!r}"
        ) from error
    return table, np.delete(np.arange(len(table) + len(skipped)), np.array(skipped, int))


def _find_header(start: str, wanted: Sequence[str]) -> tuple[str, list[str], int]:
    """The delimiter, the names, and where the rows begin."""
    lines = io.StringIO(start).readlines()
    csv.field_size_limit(max(len(start), csv.field_size_limit()))
    best: tuple[tuple[int, ...], str, list[str], int] = ((), ",", [], 0)
    for delimiter in DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [(row, reader.line_num) for row in itertools.islice(reader, HEADER_ROWS)]
        rank, place = _best_header([row for row, _ in rows], wanted)
        if rank > best[0]:
            best = (rank, delimiter, *rows[place])
    _, delimiter, names, header_lines = best
    return delimiter, names, sum(map(len, lines[:header_lines]))


def _best_header(rows: list[list[str]], wanted: Sequence[str]) -> tuple[tuple[int, ...], int]:
    """The rank and place of the row that names the most wanted columns.

    Without a match it is the first full row of a regular table, whose names make the best
    suggestions.
    """
    keys = {name_key(name) for name in wanted}
    filled = {place: row for place, row in enumerate(rows) if "".join(row).strip()}
    widths = Counter(map(len, filled.values()))
    ranks = []
    for place, row in filled.items():
        names = {name_key(cell) for cell in set(row)} - {""}
        regular = widths[len(row)] > len(filled) // 2
        ranks.append(((len(keys & names), len(names) > 1, len(row) > 1, regular, -place), place))
    return max(ranks, default=((), 0))
