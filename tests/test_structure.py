"""The rules of docs/architecture.md that can be read off the source."""

import ast
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "sketchjax"
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
    for path in PACKAGE.rglob("*.py")
}
LAYERS = [
    {"core"},
    {"losses", "penalties", "status", "operators"},
    {"linalg", "arguments", "problem"},
    {"sketches"},
    {"regression", "lowrank"},
    {"stream", "estimators"},
    {"__init__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported_parts(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sketchjax"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_imports_point_down():
    upwards = [
        (path, other)
        for path, source in SOURCES.items()
        for other in imported_parts(source)
        if other != (own := re.split("[/.]", path)[0]) and HEIGHT[other] >= HEIGHT[own]
    ]
    assert upwards == []


def test_one_file_uses_the_internals_of_jax():
    internal = re.compile(r"\bjax\.(_src|core|extend|interpreters)\b")
    assert [path for path, source in SOURCES.items() if internal.search(source)] == [
        "core/internals.py"
    ]


def test_one_file_tells_platforms_apart():
    assert [path for path, source in SOURCES.items() if "default_backend" in source] == [
        "core/tuning.py"
    ]
