import ast
from pathlib import Path

import tflayers

PACKAGE = Path(tflayers.__file__).parent
# A part may import those after it.
ORDER = "__main__ cli export training runtime config frontend compiler layers datasets fingerprint tensor".split()
ORDER += "metrics options users_code files errors lazy".split()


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


def test_tensorflow_comes_through_the_lazy_module_and_only_where_it_may():
    direct = {part for part, path in parts() for name in imports(path) if name.split(".")[0] in ("tensorflow", "keras")}
    lazy = {part for part, path in parts() for name in imports(path) if name == "tflayers.lazy.tf"}
    assert (direct, lazy) == ({"lazy"}, {"layers", "runtime", "training", "export"})


def test_only_the_loader_imports_the_stand_ins():
    users = {path for _, path in parts() for name in imports(path) if name.startswith("tflayers.config.compat")}
    assert {path for path in users if path.parent.name != "compat"} == {PACKAGE / "config" / "running.py"}


def test_every_public_name_resolves():
    assert tflayers.__all__ and [name for name in tflayers.__all__ if getattr(tflayers, name) is None] == []
