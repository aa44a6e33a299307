"""Writes `reference.md` from the docstrings: `python docs/build_reference.py`."""

import functools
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
    "recipes": "Optimizers on the public protocol",
    "partition": "Groups",
    "matrix": "Matrices",
    "second_order": "Second order",
    "proximal": "Penalties and projections",
    "solvers": "Solvers",
    "constraints": "Constraints",
    "training": "Training",
    "curvature": "Curvature",
    "problems": "Problems",
    "plot": "Plots",
    "extend": "Writing a rule",
}


def public():
    """Every public name, with what it names."""
    for module in gradtx, gradtx.curvature, gradtx.problems, gradtx.plot, gradtx.extend:
        for name in module.__all__:
            item = getattr(module, name)
            if inspect.isfunction(item) or inspect.isclass(item):
                yield f"{module.__name__}.{name}".removeprefix("gradtx."), item


def as_markdown(paragraph):
    head, _, rest = paragraph.partition("\n")
    if head.startswith(">>>"):
        return f"```python\n{paragraph}\n```"
    if head in ("Args:", "Attributes:", "Checks:"):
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
    paragraphs = list(map(as_markdown, inspect.getdoc(item).split("\n\n")))
    if inspect.isclass(item) and name.startswith("extend."):
        paragraphs.append("\n".join(members(item)))
    return "\n\n".join(filter(None, parts + paragraphs))


def members(cls):
    """A line for each documented method and property of a class."""
    for name, member in vars(cls).items():
        is_code = inspect.isfunction(member) or isinstance(
            member, property | functools.cached_property
        )
        if is_code and member.__doc__ and not name.startswith("_"):
            if inspect.isfunction(member):
                name += f"({', '.join(list(inspect.signature(member).parameters)[1:])})"
            yield f"- `{name}`: {' '.join(member.__doc__.split())}"


def reference():
    def package(pair):
        name, item = pair
        folder = name.split(".")[0] if "." in name else item.__module__.split(".")[1]
        return list(SECTIONS).index(folder)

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
