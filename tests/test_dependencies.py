"""pyproject.toml declares what the package imports, and no more."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DISTRIBUTIONS = {"PIL": "pillow", "sklearn": "scikit-learn"}
ONLY_CAPPED = {"click"}  # typer's


def names(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}


def imported():
    modules = set()
    for file in (ROOT / "fedsim").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "distribution":
                modules.add(node.args[0].value)  # it reads that package's files
    packages = {module.split(".")[0] for module in modules} - {"fedsim", *sys.stdlib_module_names}
    return {DISTRIBUTIONS.get(package, package.replace("_", "-")) for package in packages}


def test_the_imports_are_the_dependencies_but_for_extras():
    extras = [names(each) for key, each in PROJECT["optional-dependencies"].items() if key != "dev"]
    assert imported().difference(*extras) == names(PROJECT["dependencies"]) - ONLY_CAPPED
