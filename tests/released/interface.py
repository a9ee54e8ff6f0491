"""What programs can rely on, as one sentence for each promise.

A release keeps the promises of the one before if it has all of its sentences, and no new one that
says "needs". So a new optional argument, flag, key or column is no break.
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import torch
import typer.main
from torch import nn

import fedsim
from fedsim.cli import app
from fedsim.deploy import apps
from fedsim.extend import Method
from tests.released.cases import SITES, command, experiment

REFERENCE = Path(__file__).parents[2] / "docs" / "reference.md"
MODULES = ("callbacks", "extend", "models", "monitor", "optim")
BATCH_HOOKS = {
    "train": "begin after_pred after_loss after_backward before_step after_step end",
    "valid": "begin after_pred after_loss end",
    "predict": "begin end",
}


def promises():
    """It runs small experiments, in a working folder that holds the inputs."""
    return sorted({*_python(), *_commands(typer.main.get_command(app)), *_keys(), *_observed()})


def broken(released, current):
    def owner(sentence):
        return sentence.partition(" needs ")[0]

    by_keyword = {re.sub(r" at \d+$", "", line) for line in current}
    lost = [line for line in set(released) - set(current) - by_keyword if " needs " not in line]
    demands = [line for line in set(current) - set(released) if " needs " in line]
    return sorted(lost + [line for line in demands if f"{owner(line)} exists" in released])


def _python():
    for module in (fedsim, *(getattr(fedsim, name) for name in MODULES)):
        for name in module.__all__:
            yield from _object(f"{module.__name__}.{name}", getattr(module, name))
    for name in ("client_app", "server_app"):
        yield from _object(f"fedsim.deploy.apps.{name}", getattr(apps, name))


def _object(name, thing):
    yield f"{name} exists"
    if isinstance(thing, type):
        errors = [base for base in thing.__mro__[:-1] if base.__module__ == "builtins"]
        yield from (f"{name} is a {base.__name__}" for base in errors)
        if inspect.isfunction(thing.__init__):
            yield from _signature(name, thing.__init__)
        yield from _members(name, thing)
    elif inspect.isfunction(thing):
        yield from _signature(name, thing)


def _members(name, thing):
    """Of a class or an instance, without those that it inherits from other libraries."""
    kind = thing if isinstance(thing, type) else type(thing)
    own = [base for base in kind.__mro__ if base.__module__.startswith("fedsim")]
    members = {member for base in own for member in vars(base)} | set(
        getattr(thing, "__dict__", ())
    )
    if dataclasses.is_dataclass(kind):
        members |= {field.name for field in dataclasses.fields(kind)}
    for member in members:
        if member == "__sub__" or not member.startswith(("_", "model_config")):
            yield f"{name}.{member} exists"
            if inspect.isroutine(method := getattr(kind, member, None)) and callable(method):
                yield from _signature(f"{name}.{member}", method)


def _signature(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name} takes any {p.kind.description} arguments"
            continue
        yield f"{name} takes {p.name}" + f" at {place}" * (p.kind is not p.KEYWORD_ONLY)
        if p.default is p.empty:
            yield f"{name} needs {p.name}"
        else:
            yield f"{name} defaults to {p.name}={p.default!r}"


def _commands(group, name="fedsim"):
    yield f"`{name}` exists"
    arguments = [p for p in group.params if p.param_type_name == "argument"]
    for p in group.params:
        words = [f"argument {arguments.index(p)}"] if p in arguments else p.opts
        for word in words:
            yield f"`{name}` takes {word}" + " many times" * (p.multiple or p.nargs < 0)
            yield f"`{name}` " + (
                f"needs {word}" if p.required else f"defaults to {word}={p.default}"
            )
    for word, inner in getattr(group, "commands", {}).items():
        yield from _commands(inner, f"{name} {word}")


def _keys():
    """The reference is written from the schema and the registries, and a test holds it to them."""
    for section in REFERENCE.read_text(encoding="utf-8").split("\n## ")[1:]:
        heading = section.partition("\n")[0]
        for name, *cells in re.findall(r"^\| `(\S+)` \|([^|]*)\|(?:([^|]*)\|)?", section, re.M):
            if heading.startswith(("[", "Top")):
                yield from _key(name, *map(str.strip, cells))
            elif name != "name":
                yield f"{heading}: {name} exists"
                for option, mark in re.findall(r"`([^`]+)`( \(required\))?", cells[0]):
                    yield f"{heading}: {name} takes {option}"
                    yield from [f"{heading}: {name} needs {option}"] * bool(mark)


def _key(key, takes, default):
    yield f"key {key} exists"
    for kind in re.findall(
        r'"[^"]+"|file\.py|\b(?:integer|number|text|boolean|list|table)\b', takes
    ):
        yield f"key {key} takes {kind}"
    table, _, name = key.rpartition(".")
    yield (
        f"key {table} needs {name}"
        if default == "required"
        else f"key {key} = {default or 'unset'}"
    )


def _observed():
    """What is written, printed, returned, or handed to a user's code."""
    handed = {}

    class Watching(Method):
        def fit(self, client):
            handed["client"] = client
            return super().fit(client)

    def simulate(name, settings, **objects):
        given = experiment(settings | {"rounds": 1})
        return _outputs(name, fedsim.simulate(given, out=name, verbose=False, **objects))

    number = {"data": {"source": "visits", "label": "age", "validation_fraction": 0.2}}
    classes = {"data": {"source": "digits", "clients": 2}, "faults.hostile": 0.5}
    outputs = simulate("regression", number, method=Watching())
    outputs |= simulate("classes", classes, on_round=lambda round: handed.update(round=round))

    private = experiment({"data": SITES, "rounds": 1, "privacy": {"level": "sample", "epsilon": 3}})
    outputs["`fedsim privacy --json`"] = json.loads(command("privacy", "experiment.toml", "--json"))
    outputs["`fedsim audit --json`"] = json.loads(command("audit", "experiment.toml", "--json"))
    comparison = fedsim.compare(private, seeds=1, verbose=False)
    handed |= {"comparison": comparison, "run": comparison.runs["epsilon-3"][0]}
    outputs |= _outputs("private", handed["run"])
    outputs["comparison.csv"] = comparison.table.columns
    outputs["a comparison's folder"] = _files(comparison.path)
    printed = [
        command("predict", "regression", "visits"),
        command("predict", handed["run"].path, "new.npz"),
    ]
    outputs["`fedsim predict`"] = [name for csv in printed for name in csv.split()[0].split(",")]

    for what, names in outputs.items():
        yield from (f"{what} has {name}" for name in names)
    for name, thing in (handed | {"learner": handed["round"].learner}).items():
        yield from _members(f"a {name}", thing)
    yield from (f"callbacks get {hook}" for hook in _hooks_called())


def _outputs(kind, run):
    found = {f"{name}.csv": getattr(run, name).columns for name in ("rounds", "clients")}
    found |= {"summary.json": run.summary, "folder": _files(run.path)}
    return {f"a {kind} run's {what}": names for what, names in found.items()}


def _files(folder):
    return [path.name for path in folder.iterdir() if not path.name.startswith(".")]


def _hooks_called():
    phases = ("fit", "round", "epoch", *BATCH_HOOKS)
    hooks = [f"on_{phase}_{edge}" for phase in phases for edge in ("begin", "end")]
    hooks += [f"on_{kind}_batch_{at}" for kind, ats in BATCH_HOOKS.items() for at in ats.split()]
    called = set()
    spy = type("Spy", (), {hook: lambda *_, hook=hook: called.add(hook) for hook in hooks})()

    model, batches = nn.Linear(2, 2), [(torch.rand(2, 2), torch.arange(2))]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    learner = fedsim.Learner(model, nn.CrossEntropyLoss(reduction="none"), None, "cpu", optimizer)
    learner.fit(batches, validation=batches, callbacks=[spy], verbose=False)
    learner.predict(batches, callbacks=[spy], verbose=False)
    fedsim.simulate(experiment({"rounds": 1}), callbacks=[spy], verbose=False)
    return called
