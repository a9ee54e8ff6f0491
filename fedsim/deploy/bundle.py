"""An experiment in a form that can travel, and the Flower app that carries it."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

import fedsim
from fedsim.deploy.outline import Outline
from fedsim.errors import InputError, describe
from fedsim.experiment import Experiment
from fedsim.files import write_atomically
from fedsim.user_code import split_reference

EXPERIMENT = "experiment.toml"
MODULE = "fedsim_app.py"

MODULE_TEXT = """\
from pathlib import Path

from fedsim.deploy.apps import client_app, server_app

server = server_app(Path(__file__).parent)
client = client_app(Path(__file__).parent)
"""
_PROJECT = {
    # With no dependencies, a SuperLink that installs them has nothing to fetch.
    "project": {
        "name": "fedsim-app",
        "version": fedsim.__version__,
        "description": "A fedsim experiment. The server and every site need fedsim installed.",
        "dependencies": [],
    },
    "tool": {
        "flwr": {
            "app": {
                "publisher": "fedsim",
                "components": {"serverapp": "fedsim_app:server", "clientapp": "fedsim_app:client"},
                "config": {"out": "", "resume": False, "question": ""},
            }
        }
    },
}


def write_app(experiment: Experiment, outline: Outline, folder: Path) -> None:
    write_experiment(experiment, outline, folder)
    write_atomically(folder / MODULE, MODULE_TEXT)
    write_atomically(folder / "pyproject.toml", tomli_w.dumps(_PROJECT))


def write_experiment(experiment: Experiment, outline: Outline, folder: Path) -> None:
    """With its schema and the user's code, and with paths to those that hold wherever it goes."""
    folder.mkdir(exist_ok=True)
    settings = experiment.model_dump(
        exclude_unset=True, exclude_none=True, exclude={"arms", "compare"}
    )
    data, homes = settings.pop("data", {}), list[Path]()
    if schema := data.get("schema"):
        write_atomically(folder / "schema.json", Path(schema).read_bytes())
        data["schema"] = "schema.json"

    def carried(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: carried(item) for key, item in value.items()}
        if isinstance(value, list):
            return [carried(item) for item in value]
        if not (isinstance(value, str) and (reference := split_reference(value))):
            return value
        file, name = reference
        if file.parent not in homes:
            homes.append(file.parent)
        home = Path("code", str(homes.index(file.parent)))
        for each in with_neighbours(file):
            copy = folder / home / each.relative_to(file.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(copy, each.read_bytes())
        return f"{(home / file.name).as_posix()}:{name}"

    text = tomli_w.dumps(carried(settings) | {"data": data})
    write_atomically(folder / EXPERIMENT, text)
    outline.write(folder)


def with_neighbours(file: Path) -> list[Path]:
    """The file, and the modules and packages beside it that it imports. No others leave."""
    found = [file]
    for each in found:
        for name in _imported(each):
            module, package = file.with_name(f"{name}.py"), file.with_name(name)
            files = [module] if module.is_file() else sorted(package.rglob("*.py"))
            if name != "fedsim" and (module.is_file() or any(package.glob("*.py"))):
                found += [new for new in files if new not in found]
    return found


def _imported(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{file} cannot be sent to the sites: {describe(error)}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
