"""Writes docs/api.md from the docstrings. Run `python docs/make_api.py`."""

import inspect
import itertools
import re
import textwrap
from pathlib import Path

import sketchjax as sj
from sketchjax import estimators

PAGE = Path(__file__).with_name("api.md")
LOW_RANK = "Columns LowRank SVD Subspace robust_low_rank robust_subspace select_columns svd"
#: Each section's title, the module that exports its names, and those names.
SECTIONS = [
    ("Regression", sj, sj.regression.__all__),
    ("Losses", sj.losses, sj.losses.__all__),
    ("Sketches", sj, sj.sketches.__all__),
    ("Low-rank approximation", sj, [*LOW_RANK.split(), "weak_coreset"]),
    ("Streams", sj.stream, sj.stream.__all__),
    ("Estimators", estimators, estimators.__all__),
    ("Status", sj, sj.status.__all__),
]


def markdown(docstring):
    """Sections of arguments become lists, and examples become code blocks."""
    paragraphs = []
    for text in inspect.cleandoc(docstring).split("\n\n"):
        title, _, body = text.partition("\n")
        if text.startswith(">>>"):
            text = f"```pycon\n{text}\n```"
        elif title in ("Args:", "Attributes:"):
            items = re.split(r"\n(?=\S)", inspect.cleandoc("\n" + body))
            pairs = (" ".join(item.split()).split(": ", 1) for item in items)
            lines = (f"- `{names.replace(', ', '`, `')}`: {meaning}" for names, meaning in pairs)
            text = "\n".join([f"**{title}**\n", *lines])
        elif title in ("Returns:", "Raises:"):
            text = f"**{title}** {' '.join(body.split())}"
        paragraphs.append(text)
    return "\n\n".join(paragraphs)


def call(name, function):
    """The signature without its annotations, which differ between versions of JAX."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def members(cls, public):
    """One line for each documented method and property, unless a public base has it."""
    bases = itertools.takewhile(lambda base: base not in public, cls.__mro__[1:])
    found = {}
    for owner in (cls, *bases):
        for name, value in vars(owner).items() if owner.__module__.startswith("sketchjax") else ():
            is_member = inspect.isfunction(value) or isinstance(value, property)
            if is_member and value.__doc__ and not name.startswith("_"):
                head = name if isinstance(value, property) else call(name, value)
                found.setdefault(name, f"- `{head}`: {' '.join(value.__doc__.split())}")
    return "\n".join(found.values())


def entry(name, value, public):
    parts = [f"### `{name}`"]
    # Results are made by the library, so their constructors are left out.
    is_result = hasattr(value, "status") or name.endswith(("Summary", "Status", "Warning"))
    if not is_result:
        signature = textwrap.fill(
            call(name.rpartition(".")[2], value), 96, subsequent_indent="    "
        )
        parts.append(f"```text\n{signature}\n```")
    parts.append(markdown(value.__doc__))
    if inspect.isclass(value) and (listed := members(value, public)):
        parts += ["**Methods and properties:**", listed]
    return "\n\n".join(parts)


def exported(module, names):
    prefix = module.__name__.replace("sketchjax", "sj")
    chosen = [(f"{prefix}.{name}", getattr(module, name)) for name in names]
    return sorted(chosen, key=lambda pair: (inspect.isclass(pair[1]), pair[0]))


def render():
    """The text of the page."""
    sections = {title: exported(*where) for title, *where in SECTIONS}
    public = {value for names in sections.values() for _, value in names}
    parts = [
        "# API",
        "`python docs/make_api.py` generates this page from the docstrings. `sj` stands for\n"
        "`sketchjax`, and `sketchjax.estimators` needs an import of its own.",
        " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in sections),
    ]
    for title, names in sections.items():
        parts += [f"## {title}", *(entry(name, value, public) for name, value in names)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
