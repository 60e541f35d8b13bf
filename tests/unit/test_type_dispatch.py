"""Code asks a model for its `capabilities` and calls a kernel's methods, without testing types."""

import ast
import re
from functools import cache
from typing import NamedTuple

import pytest
from paths import ROOT

SOURCE_DIRECTORY = ROOT / "src" / "retrodict"


class Rule(NamedTuple):
    """The objects whose type and attributes only some packages may test."""

    base_classes: set[str]
    variable_pattern: str  # matches the whole name of a variable or attribute that holds one
    exempt_packages: set[str]
    permitted_calls: set[tuple[str, str]]  # the path and source of each type test elsewhere


RULES = {
    "model": Rule(
        base_classes={"Model"},
        variable_pattern=r"(\w*_)?model|_?reduced",
        exempt_packages={"models", "reduction", "fem"},
        permitted_calls={
            # Validation of arguments.
            ("cli/commands.py", "isinstance(model, ReducedModelBase)"),
            ("inference/method.py", "isinstance(reduced, Model | bool)"),
            ("api/invert.py", "isinstance(reduced, Model | Mapping)"),
            ("probability/observations.py", "isinstance(value, Model)"),
            ("project/models.py", "isinstance(function.func, Model)"),
            # An assertion that narrows the type for mypy.
            ("examples/wellfield.py", "isinstance(model, rd.UnsteadyModel)"),
        },
    ),
    "kernel": Rule(
        base_classes={"Kernel"},
        variable_pattern=r"(\w*_)?kernel",
        exempt_packages={"sampling"},
        # Validation of the `method` argument.
        permitted_calls={("inference/method.py", "isinstance(method, Kernel)")},
    ),
}


@cache
def parse_sources():
    """Return the calls and class definitions of each module, by path within the package."""
    return {
        path.relative_to(SOURCE_DIRECTORY): [
            node
            for node in ast.walk(ast.parse(path.read_bytes()))
            if isinstance(node, ast.Call | ast.ClassDef)
        ]
        for path in SOURCE_DIRECTORY.rglob("*.py")
    }


def get_identifier(node):
    """Return the last identifier of the expression `node`, such as `b` for `a.b[0]`, or ''."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(value=value) | ast.NamedExpr(value=value):
            return get_identifier(value)
    return ""


def find_subclasses(class_names):
    """Return `class_names` and the names of all their direct and indirect subclasses."""
    subclass_names = {
        node.name
        for nodes in parse_sources().values()
        for node in nodes
        if isinstance(node, ast.ClassDef) and class_names & set(map(get_identifier, node.bases))
    }
    if subclass_names <= class_names:
        return class_names
    return find_subclasses(class_names | subclass_names)


def is_type_test(node, class_names, variable_pattern):
    """Return whether `node` tests for one of `class_names`, or inspects a matching variable."""
    match node:
        case ast.Call(ast.Name("isinstance" | "issubclass"), [_, classes]):
            return bool(class_names & set(map(get_identifier, ast.walk(classes))))
        case ast.Call(ast.Name("hasattr" | "getattr"), [subject, *_]):
            return bool(re.fullmatch(variable_pattern, get_identifier(subject)))
    return False


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_types_are_tested_only_in_their_own_packages(rule):
    class_names = find_subclasses(rule.base_classes)
    type_tests = {
        (path.as_posix(), ast.unparse(node))
        for path, nodes in parse_sources().items()
        if path.parts[0] not in rule.exempt_packages
        for node in nodes
        if is_type_test(node, class_names, rule.variable_pattern)
    }
    assert type_tests == rule.permitted_calls


@pytest.mark.parametrize(
    ("kind", "source", "is_expected"),
    [
        ("model", "isinstance(x, int | rd.Executable)", True),
        ("model", "isinstance(x, (int, JointModel))", True),
        ("model", "hasattr(problem.model, 'time')", True),
        ("model", "isinstance(model, bool)", False),
        ("model", "getattr(error, '__notes__', ())", False),
        ("kernel", "isinstance(x, SplitHmc)", True),
        ("kernel", "getattr(chains.kernel, 'kernels', None)", True),
    ],
)
def test_type_tests_are_recognised(kind, source, is_expected):
    rule, node = RULES[kind], ast.parse(source, mode="eval").body
    class_names = find_subclasses(rule.base_classes)
    assert is_type_test(node, class_names, rule.variable_pattern) == is_expected
