"""Every public name is a promise, so the manual must have it."""

import inspect
import re
from pathlib import Path

import pytest

from fedsim import Learner, callbacks, models, monitor
from fedsim.learning.callbacks.hooks import HOOKS
from tests.learning.callbacks.kit import make_learner

DOCS = Path(__file__).parents[2] / "docs"
INSTANCES = {
    Learner: make_learner,
    callbacks.CallbackError: lambda: None,  # all that it has is an exception's
    callbacks.Context: lambda: callbacks.Context(None),
    callbacks.Scheduler: lambda: callbacks.Scheduler("LinearLR"),
    callbacks.TensorBoard: lambda: pytest.importorskip("tensorboard") and callbacks.TensorBoard(),
}
PUBLIC = [(Learner, "learner.md")] + [
    (getattr(module, name), pages)
    for module, pages in {
        callbacks: "learner.md",
        monitor: "learner.md",
        models: "models.md",
    }.items()
    for name in module.__all__
]


def promises_of(public):
    names, functions = {public.__name__}, [public]
    if isinstance(public, type):
        instance = INSTANCES.get(public, public)()
        members = {name for name in dir(instance) if name[0] != "_" and name not in HOOKS}
        names |= members
        functions = [public.__init__, *(getattr(public, name, None) for name in members)]
    for function in filter(inspect.isfunction, functions):
        names |= inspect.signature(function).parameters.keys() - {"self"}
    return names


@pytest.mark.parametrize(("public", "pages"), PUBLIC)
def test_each_attribute_method_and_argument_is_documented(public, pages):
    text = "".join((DOCS / page).read_text() for page in pages.split())
    quoted = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    assert promises_of(public) - set(re.findall(r"\w+", " ".join(quoted))) == set()
