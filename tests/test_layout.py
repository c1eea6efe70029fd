"""The shape of the repo: few files at the top, and imports that run one way."""

import ast
import sys

import pytest
from helpers import REPO

FOLDERS = {"common", "inputs", "training", "reporting", "benchmark"}
OURS = FOLDERS | {path.stem for path in REPO.glob("*.py")}
MAY_IMPORT = {
    "common": set(),
    "inputs": {"common"},
    "data": {"inputs", "common"},
    "models": {"inputs", "common"},
    "training": {"models", "inputs", "common"},
    "reporting": {"common"},
    "train": {"data", "models", "training", "inputs", "common"},
}


def imported_by(place):
    paths = (REPO / place).glob("*.py") if place in FOLDERS else [REPO / f"{place}.py"]
    names = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    return {name.split(".")[0] for name in names}


@pytest.mark.parametrize("place", MAY_IMPORT)
def test_imports_run_one_way(place):
    assert imported_by(place) & OURS <= MAY_IMPORT[place] | {place, "methods"}


def test_methods_needs_only_numpy():
    assert imported_by("methods") - sys.stdlib_module_names == {"numpy"}


def test_the_tree_is_small_and_shallow():
    assert len(list(REPO.glob("*.py"))) <= 10
    assert not [path for folder in FOLDERS for path in (REPO / folder).glob("*/*.py")]
