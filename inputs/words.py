"""Texts and codes as bags of words."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import Refusal
from common.names import find_values
from inputs.tensors import Ragged, Tokens

MAX_VOCABULARY = 30_000
FEWEST_KNOWN, ENOUGH_WORDS = 0.01, 50
# Korean has spaces, but joins particles to its words.
SCRIPTS = "Han Hiragana Katakana Hangul Thai Lao Khmer Myanmar Tibetan".split()
UNSPACED = "[ー" + "".join(rf"\p{{{script}}}" for script in SCRIPTS) + "]"
SEPARATORS = {"text": r"[^\pL\pN\pM]+", "codes": r"[\s,;|]+"}


def split(raw: pd.DataFrame, kind: str, by_character: bool = True) -> pa.Array:
    """A list of lower-case words per row.

    In scripts without spaces, each character and each pair of neighbours is a word.
    """
    texts = [pa.array(column.tolist(), pa.large_string()) for _, column in raw.items()]
    joined = pc.binary_join_element_wise(*texts, pa.scalar(" ", pa.large_string()))
    if kind == "text" and by_character:
        joined = _spaced(pc.utf8_normalize(joined, "NFKC"))
    return pc.split_pattern_regex(pc.utf8_lower(joined), SEPARATORS[kind])


def _spaced(texts: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring_regex(texts, UNSPACED)).as_py():
        return texts
    # Each character becomes "c c c", and its outer copies join those of its neighbours.
    tripled = pc.replace_substring_regex(texts, f"({UNSPACED}\\pM*)", "\x01\\1 \\1 \\1\x01")
    paired = pc.replace_substring(tripled, "\x01\x01", "")
    return pc.replace_substring(paired, "\x01", " ")


def vocabulary(rows: pa.Array, columns: list[str]) -> list[str]:
    """The commonest words. A large vocabulary leaves out those seen once or twice."""
    counts = rows.flatten().to_pandas().value_counts(sort=False).drop("", errors="ignore")
    counts = counts[counts >= (3 if len(counts) > 5000 else 1)]
    if counts.empty:
        raise Refusal(f"{', '.join(columns)} holds nothing to learn from in the training rows")
    return counts.sort_values(ascending=False, kind="stable").index[:MAX_VOCABULARY].tolist()


def to_tokens(rows: pa.Array, known: list[str], kind: str) -> Tokens:
    """Unknown words are left out. Codes match as a table's categories do."""
    found = rows.flatten().dictionary_encode()
    if kind == "codes":
        places = np.array(find_values(found.dictionary.to_pylist(), known), np.int32)
    else:
        vocabulary = pa.array(known, pa.large_string())
        places = pc.index_in(found.dictionary, vocabulary).fill_null(-1).to_numpy()
    ids = places[found.indices.to_numpy()]
    owners = pc.list_parent_indices(rows).to_numpy()
    lengths = np.bincount(owners[ids >= 0], minlength=len(rows))
    return Tokens(Ragged(ids[ids >= 0], lengths), len(known))


def refuse_strangers(rows: pa.Array, tokens: Tokens, columns: list[str]) -> None:
    """For new rows of which a model knows next to no word."""
    written = rows.flatten().filter(pc.not_equal(rows.flatten(), ""))
    if len(written) >= ENOUGH_WORDS and len(tokens.texts.ids) < FEWEST_KNOWN * len(written):
        raise Refusal(
            f"the model knows next to none of the words in {', '.join(map(repr, columns))}, such "
            f"as {written[0].as_py()!r}"
        )
