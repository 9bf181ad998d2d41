import ast
import graphlib
from collections import Counter
from pathlib import Path

import tflayers

PACKAGE = Path(tflayers.__file__).parent
# A part may import those after it.
ORDER = "__main__ cli api export inference pretrained training reporting checkpoints metrics".split()
ORDER += "decoding runtime config".split()
ORDER += "frontend compiler layers datasets fingerprint tensor options users_code files errors lazy".split()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def parts():
    for path in sorted(PACKAGE.rglob("*.py")):
        if path != PACKAGE / "__init__.py":
            yield path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path


def test_imports_run_one_way():
    upward = [
        f"{path} imports {name}"
        for part, path in parts()
        for name in imports(path)
        if name.startswith("tflayers.") and name != "tflayers.__version__"
        if name.split(".")[1] not in ORDER[ORDER.index(part) :]
    ]
    assert upward == []


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports_that_run(node):
    """Those under `if TYPE_CHECKING` are for annotations only."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_that_run(child)


def test_no_modules_import_each_other_in_a_circle():
    trees = {module_name(path): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
    graph = {
        module: {name if name in trees else name.rpartition(".")[0] for name in imports_that_run(tree)} & trees.keys()
        for module, tree in trees.items()
    }
    assert "tflayers.errors" in graph["tflayers.options"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules


def test_no_class_name_is_defined_twice():
    classes = (node for path in PACKAGE.rglob("*.py") for node in ast.parse(path.read_text(encoding="utf-8")).body)
    counts = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert counts["Layer"] == 1
    assert [name for name, count in counts.items() if count > 1] == []


def test_tensorflow_comes_through_the_lazy_module_and_only_where_it_may():
    direct = {part for part, path in parts() for name in imports(path) if name.split(".")[0] in ("tensorflow", "keras")}
    lazy = {part for part, path in parts() for name in imports(path) if name == "tflayers.lazy.tf"}
    assert (direct, lazy) == ({"lazy"}, {"layers", "runtime", "checkpoints", "reporting", "training", "export"})


def test_only_the_loader_imports_the_stand_ins():
    users = {path for _, path in parts() for name in imports(path) if name.startswith("tflayers.config.returnn")}
    assert {path for path in users if path.parent.name != "returnn"} == {PACKAGE / "config" / "script.py"}


def test_every_public_name_resolves():
    assert tflayers.__all__ and [name for name in tflayers.__all__ if getattr(tflayers, name) is None] == []
