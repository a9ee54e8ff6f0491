"""An experiment's callbacks: making them, and refusing those that cannot work on their side."""

from collections.abc import Sequence
from typing import Any

from fedsim.callbacks import BUILT_IN
from fedsim.errors import InputError, suggestion
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.experiment.settings import ClientSettings, ServerSettings
from fedsim.learning.callbacks.hooks import DEFAULT_OPTIMIZER, hooks_of, is_built_in, listed
from fedsim.learning.callbacks.optimization import Scheduler
from fedsim.preparation.naming import instance

# How the names of the hooks begin that each side calls between on_fit_begin and on_fit_end.
_STEP_HOOKS = {"server": ("on_round",), "client": ("on_epoch", "on_train")}


def make_callbacks(
    side: str, settings: ClientSettings | ServerSettings, given: Sequence[object]
) -> tuple[list[object], list[dict[str, Any]] | None]:
    """For the `client` or the `server`: the callbacks, and their tables with defaults filled in."""
    key, given = f"{side}.callbacks", listed(given)
    own = [each for each in settings.callbacks or () if not (given and each.name == FROM_PYTHON)]
    pairs = [instance(each, key, BUILT_IN) for each in own]
    pairs += [(each, {"name": FROM_PYTHON, "class": type(each).__name__}) for each in given]
    for callback, _ in pairs:
        hooks, name = hooks_of(callback), type(callback).__name__
        called = ("on_fit", *_STEP_HOOKS[side])
        if not any(hook.startswith(called) for hook in hooks):
            raise InputError(
                f"{key}: {name} would never be called. A {side} calls the hooks that begin with "
                f"{' or '.join(called)}."
            )
        if isinstance(callback, Scheduler):
            _check_scheduler(side, settings, callback)
    return [callback for callback, _ in pairs], [table for _, table in pairs] or None


def _check_scheduler(
    side: str, settings: ClientSettings | ServerSettings, scheduler: Scheduler
) -> None:
    where = f"{side}.callbacks: {type(scheduler).__name__}"
    if settings.optimizer is None:
        raise InputError(f"{where} needs {side}.optimizer.")
    if settings.schedule:
        raise InputError(f"{where} and {side}.schedule both set the rate. Remove one.")
    if scheduler.step_on and not scheduler.step_on.startswith(_STEP_HOOKS[side]):
        raise InputError(f"{where}: a {side} never calls {scheduler.step_on}. Remove step_on.")
    if scheduler.optimizer != DEFAULT_OPTIMIZER:
        raise InputError(f"{where}: a {side} has one optimizer. Remove the option.")


def check_monitors(side: str, callbacks: Sequence[object], known: Sequence[str], note: str) -> None:
    for callback in callbacks:
        name = getattr(callback, "monitor", None) if is_built_in(callback) else None
        if name and name not in known:
            raise InputError(
                f"{side}.callbacks: {type(callback).__name__} cannot monitor {name!r}. "
                f"{note or suggestion(name, known)}"
            )
