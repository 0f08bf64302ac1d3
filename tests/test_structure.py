"""Rules of the design that import-linter cannot see."""

import ast
import re

import pytest

from tests.support.cluster import ROOT

PACKAGES = ("gpu_core", "dra_driver", "controller", "kubectl_gpu", "gpu_sandbox")


def modules(*packages):
    paths = (path for package in packages for path in sorted((ROOT / package).rglob("*.py")))
    return {
        str(path.relative_to(ROOT)): ast.parse(path.read_text())
        for path in paths
        if "_pb2" not in path.name
    }


def foreign_writes(tree):
    """The lines that assign to, or delete, a field of any object but `self`."""
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            field = node
            while isinstance(field, ast.Subscript):
                field = field.value
            if isinstance(field, ast.Attribute) and ast.unparse(field.value) != "self":
                yield node.lineno


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("self.a = self.b[1] = c = d[2] = 3", 0),
        ("other.a = 1", 1),
        ("self.other.a[1] += 1", 1),
        ("a, other.b = 1, 2", 1),
        ("del other.a[1]", 1),
    ],
)
def test_what_counts_as_writing_into_another_object(code, count):
    assert len(list(foreign_writes(ast.parse(code)))) == count


def test_the_controller_changes_state_only_in_the_class_that_has_it():
    found = modules("controller").items()
    assert [f"{name}:{line}" for name, tree in found for line in foreign_writes(tree)] == []


def test_each_module_and_public_class_has_a_docstring():
    lacking = []
    for name, tree in modules(*PACKAGES).items():
        classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
        for node in (tree, *(found for found in classes if not found.name.startswith("_"))):
            if not ast.get_docstring(node):
                lacking.append(f"{name}: {getattr(node, 'name', 'the module')}")
    assert lacking == []


def test_only_the_disruptor_evicts():
    calls = re.compile(r"\b_?(writes|client|evictions)\.evict\b")
    evicting = [name for name in modules("controller") if calls.search((ROOT / name).read_text())]
    assert evicting == [
        "controller/reconcilers/disruption/disruptor.py",
        "controller/reconcilers/writes.py",
    ]
