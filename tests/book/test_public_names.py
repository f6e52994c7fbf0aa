"""The chapters use only the names that the page of the API documents."""

import ast
import dataclasses
import inspect
import re
import tomllib
from importlib import import_module
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[2]
CHAPTERS = sorted((ROOT / "book").glob("*.ipynb"))
WRONG_ANSWERS = tomllib.loads((ROOT / "tests" / "book" / "wrong_answers.toml").read_text(encoding="utf-8"))
API = (ROOT / "book" / "reference" / "api.md").read_text(encoding="utf-8")
PACKAGE = "optablate_lite"


def documented_names():
    """The full name of each module, function, class and constant on the page."""
    names = set()
    for directive, name in re.findall(r"(?m)^\.\. ([\w:]+):: ([\w.]+)", API):
        if directive == "currentmodule":
            module = name
            names.add(module)
        else:
            names.add(f"{module}.{name}")
    return names


def undocumented_members():
    """The attributes of the package's classes that the page neither lists nor names in a docstring."""
    package = import_module(PACKAGE)
    members = set()
    described = set()
    for name, options in re.findall(r"(?m)^\.\. autoclass:: (\w+).*((?:\n +:.*)*)", API):
        if name not in package.__all__:
            continue
        cls = getattr(package, name)
        methods = {member for member, value in inspect.getmembers(cls) if is_method_or_property(value)}
        members |= methods
        if dataclasses.is_dataclass(cls):
            members |= {field.name for field in dataclasses.fields(cls)}
        described |= set(re.findall(r"`(\w+)`", cls.__doc__))
        if re.search(r"(?m):members:$", options):
            described |= {method for method in methods if inspect.getdoc(getattr(cls, method))}
        else:
            described |= set(re.findall(r"\w+", options))
    return members - described


def is_method_or_property(value):
    return inspect.isroutine(value) or isinstance(value, property)


def violations(code):
    """The names in `code` that are private, or that belong to the package and are not documented."""
    nodes = list(ast.walk(ast.parse(code)))
    imported = {}  # maps a variable to the full name of what it holds
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    imported = {variable: name for variable, name in imported.items() if name.startswith(PACKAGE)}

    def calls_package(node):
        return isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[0] in imported

    # These variables hold a task or a result. Any other `.seed` or `.name` may be a table's column.
    returned = set()
    for node in nodes:
        if isinstance(node, ast.Assign) and calls_package(node.value):
            returned |= {ast.unparse(target) for target in node.targets}

    names = documented_names()
    hidden = undocumented_members()
    found = set(imported.values()) - names
    for node in nodes:
        if not isinstance(node, ast.Attribute):
            continue
        owner = ast.unparse(node.value)
        is_private = node.attr.startswith("_")
        is_hidden_name = owner in imported and f"{imported[owner]}.{node.attr}" not in names
        is_hidden_member = node.attr in hidden and (owner in returned or calls_package(node.value))
        if is_private or is_hidden_name or is_hidden_member:
            found.add(ast.unparse(node))
    return found


def all_code(chapter):
    """A chapter's cells, the code in its prose and solutions, and the wrong answers to its exercises."""
    blocks = []
    for cell in nbformat.read(chapter, as_version=4).cells:
        if cell.cell_type == "code":
            blocks.append(cell.source)
        else:
            blocks += re.findall(r"```python\n(.*?)```", cell.source, re.DOTALL)
    for answers in WRONG_ANSWERS.get(chapter.stem, {}).values():
        blocks += [answer["code"] for answer in answers]
    return "\n".join(blocks)


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)
def test_a_chapter_uses_only_documented_names(chapter):
    assert violations(all_code(chapter)) == set()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from optablate_lite.viz.figure import png", {"optablate_lite.viz.figure.png"}),
        ("import optablate_lite.engine", {"optablate_lite.engine"}),
        ("from optablate_lite import engine", {"optablate_lite.engine"}),
        ("oa.engine.models", {"oa.engine"}),
        ("from optablate_lite import viz\nviz.figure.png", {"viz.figure"}),
        ("result.lens()._weights", {"result.lens()._weights"}),
        ("task = oa.ioi(model)\ntask.encoder", {"task.encoder"}),
        ("oa.Task.from_prompts(model, texts).encoder", {"oa.Task.from_prompts(model, texts).encoder"}),
        ("task = oa.ioi(model)\ntask.tokenize(task.test[0].text)\ntable.seed", set()),
        ("from optablate_lite.stats import margin", set()),
    ],
)
def test_an_undocumented_name_is_recognised(code, expected):
    assert violations(f"import optablate_lite as oa\n{code}") == expected


@pytest.mark.parametrize("module", [PACKAGE, f"{PACKAGE}.viz", f"{PACKAGE}.scorecard"])
def test_every_exported_name_is_documented(module):
    assert {f"{module}.{name}" for name in import_module(module).__all__} <= documented_names()
