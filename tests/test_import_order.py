"""Imports go one way, so that each package can be read without those that come after it."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "db": set(),
    "kernels": set(),
    "probes": {"kernels"},
    "engine": {"db", "kernels", "probes"},
    "kogtune": {"db", "kernels", "probes", "engine"},
}
# In each folder, a part imports only parts that are listed before it. "*" stands for the files that aren't named.
ORDER = {
    "kernels": "* common hopper portable",
    "kernels/common": "parameters sync stopwatch interfaces step_state cta layer_sets ops attention *",
    "engine": "* model text sampling structured kvcache parallel reference backends loader tuning speculation runtime",
    "kogtune": "* bench tuner fleet daemon doctor report server cli __main__",
}


def imported_paths(file):
    """Yield whatever the file imports from this project, even inside a function, as a path from the root."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
            for package, *rest in ([*prefix, *alias.name.split(".")] for alias in node.names):
                if package == "kogtune":
                    yield Path(*rest) if rest and rest[0] in MAY_IMPORT else Path(package, *rest)


def imports(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    return [(file.relative_to(ROOT).with_suffix(""), path) for file in files for path in imported_paths(file)]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_top_folder_imports_only_those_below_it(folder):
    assert {path.parts[0] for _, path in imports(folder)} == MAY_IMPORT[folder] | {folder}


@pytest.mark.parametrize("folder", ORDER)
def test_a_subfolder_imports_only_those_listed_before_it(folder):
    order = ORDER[folder].split()

    def place(path):
        part = path.relative_to(folder).parts[0]
        return order.index(part if part in order else "*")

    assert {path.parent.name for path in (ROOT / folder).glob("*/__init__.py")} <= set(order)
    inside = [(file, path) for file, path in imports(folder) if path.is_relative_to(folder)]
    assert [f"{file} imports {path}" for file, path in inside if place(path) > place(file)] == []


def test_a_packages_init_imports_nothing_of_ours():
    """Otherwise importing a light module, as the daemon does, could load torch. The two entry points are exempt."""
    importing = {str(file.parent) for folder in MAY_IMPORT for file, _ in imports(folder) if file.name == "__init__"}
    assert importing == {"kogtune", "kogtune/cli"}
