"""Every snippet of the manual and of the docstrings runs, with x64 off as a new user has it."""

import ast
import doctest
import importlib
import re
from pathlib import Path

import jax
import pytest

import sketchjax as sj
from docs import make_api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(read(page))], ids=lambda page: page.name
)
@pytest.mark.slow
def test_snippets_run(page, x64_off, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = read(page), {"__name__": "snippets"}
    for match in SNIPPET.finditer(text):
        # The blank lines make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, match.start(1)) + match[1]
        exec(compile(source, page, "exec"), namespace)
        assert not jax.enable_x64.value


@pytest.mark.parametrize(
    "module",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted(ROOT.glob("sketchjax/**/*.py"))
        if ">>> " in read(path)
    ],
)
def test_docstring_examples_print_what_they_show(module, x64_off):
    # `testmod` would skip the public classes, which name their package as their module.
    module, runner = importlib.import_module(module), doctest.DocTestRunner(verbose=False)
    for node in ast.walk(ast.parse(read(Path(module.__file__)))):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
            runner.run(doctest.DocTestParser().get_doctest(text, vars(module), node.name, None, 0))
    assert runner.tries and not runner.failures


def test_links_lead_to_files():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`]*`", "", read(page), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_api_page_is_current_and_complete():
    page = make_api.render()
    assert read(make_api.PAGE) == page, "run python docs/make_api.py"
    assert [name for name in sj.__all__ if f"### `sj.{name}" not in page] == []
