"""Writes `reference.md` from the docstrings: `python docs/build_reference.py`."""

import inspect
import itertools
import re
import textwrap
from pathlib import Path

import gradtx
import gradtx.plot

PAGE = Path(__file__).with_name("reference.md")
SECTIONS = {
    "core": "The algebra",
    "first_order": "First order",
    "matrix": "Matrices",
    "second_order": "Second order",
    "proximal": "Penalties and projections",
    "solvers": "Solvers",
    "training": "Training",
    "curvature": "Curvature",
    "problems": "Problems",
    "plot": "Plots",
}


def public():
    """Every public name, with what it names."""
    for module in gradtx, gradtx.curvature, gradtx.problems, gradtx.plot:
        for name in module.__all__:
            if not inspect.ismodule(item := getattr(module, name)):
                yield f"{module.__name__}.{name}".removeprefix("gradtx."), item


def as_markdown(paragraph):
    head, _, rest = paragraph.partition("\n")
    if head.startswith(">>>"):
        return f"```python\n{paragraph}\n```"
    if head in ("Args:", "Attributes:"):
        return re.sub(r"(?m)^(\w+):", r"- `\1`:", textwrap.dedent(rest))
    return paragraph


def entry(name, item):
    parts = [f"### {name}"]
    if not inspect.isclass(item):
        parameters = inspect.signature(item).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        parts.append(f"`{name}{bare}`")
        result = inspect.signature(item).return_annotation
        if hasattr(result, "_fields") and not issubclass(result, gradtx.Transformation):
            parts[-1] += f" → `{result.__name__}({', '.join(result._fields)})`"
    return "\n\n".join([*parts, *map(as_markdown, inspect.getdoc(item).split("\n\n"))])


def reference():
    package = lambda pair: list(SECTIONS).index(pair[1].__module__.split(".")[1])
    contents, body = [], []
    for index, group in itertools.groupby(sorted(public(), key=package), package):
        title, items = list(SECTIONS.values())[index], list(group)
        links = (f"[`{name}`](#{name.lower().replace('.', '')})" for name, _ in items)
        contents.append(f"| {title} | {', '.join(links)} |")
        body += [f"## {title}", *itertools.starmap(entry, items)]
    opening = "Built from the docstrings by `python docs/build_reference.py`."
    index = "\n".join(["| part | names |", "| --- | --- |", *contents])
    return "\n\n".join(["# API reference", opening, index, *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
