"""Keeps pickles independent of where the code lies, and opens those of version 1.

A pickle names public classes by their public paths. Version 1 named the files that defined them.
"""

import sys
import types
from typing import Any

#: The files of version 1 that have moved, and the public classes that pickles look for there.
_MOVED = {
    "lowrank.columns": "Columns",
    "lowrank.entrywise": "LowRank",
    "lowrank.subspace": "Subspace",
    "lowrank.svd": "SVD",
    "regression.summary": "Summary",
    "sketches.row_sample": "RowSample",
}
#: Its private records that have moved. The result that holds one reads only its attributes.
_RECORDS = {"lowrank.entrywise": "_Rule"}


def export_classes(package: str) -> None:
    """Make each class in a package's `__all__` name that package as its home."""
    module = sys.modules[package]
    for value in (getattr(module, name) for name in module.__all__):
        if isinstance(value, type):
            value.__module__ = package


def restore_old_paths(package: str) -> None:
    """Put the classes of version 1 where its pickles look for them."""

    def place(path: str, name: str, value: Any) -> None:
        path = f"{package}.{path}"
        if path not in sys.modules:
            sys.modules[path] = types.ModuleType(path)
        setattr(sys.modules[path], name, value)

    for path, name in _MOVED.items():
        place(path, name, getattr(sys.modules[package], name))
    for path, name in _RECORDS.items():
        place(path, name, types.SimpleNamespace)
