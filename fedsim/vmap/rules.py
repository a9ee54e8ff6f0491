"""The rules that every program over lanes starts from. A new family of layers is added here."""

from collections.abc import Callable
from typing import Any

from fedsim.vmap import images, sequences
from fedsim.vmap.program import Rule, Rules

RULES: Rules = {**images.RULES, **sequences.RULES}
# Per-example clipping never uses these: a rule that mixed its lanes would void the guarantee.
USER_RULES: dict[Callable[..., Any], Rule] = {}


def layer_rule(function: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """A decorator: the batched engine calls `rule(lanes, *arguments)` in place of `function`.

    The rule sees tensors as one client does. `lanes.stacked(f, *tensors)` calls `f` once, with a
    leading axis of clients on each tensor and on its result. Return `NotImplemented` to decline.
    """

    def register(rule: Rule) -> Rule:
        USER_RULES[function] = rule
        return rule

    return register
