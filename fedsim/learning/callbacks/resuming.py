"""The callbacks' part of a lone Learner's checkpoint."""

import logging
from typing import Any

from fedsim.learning.callbacks.hooks import Hooks

logger = logging.getLogger(__name__)


class FitState:
    """What a lone Learner's next `fit` goes on from: the epochs done, and the callbacks' state."""

    def __init__(self) -> None:
        self._hooks: Hooks | None = None  # of the latest fit
        self._loaded: dict[str, Any] = {"epoch": 0, "callbacks": {}}

    @property
    def epoch(self) -> int:
        return (self._hooks.context.epoch or 0) if self._hooks else self._loaded["epoch"]

    def state_dict(self) -> dict[str, Any]:
        if not self._hooks:
            return self._loaded
        return {"epoch": self.epoch, "callbacks": self._hooks.state_dict()["callbacks"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = {"epoch": int(state["epoch"]), "callbacks": dict(state["callbacks"])}
        self._hooks = None

    def hand_to(self, hooks: Hooks) -> None:
        """A loaded state waits until an epoch has begun, so a fit that is refused loses none."""
        saved = self._loaded["callbacks"] if self.epoch == self._loaded["epoch"] else {}
        own = hooks.stateful()
        for name, state in saved.items():
            if name in own:
                own[name].load_state_dict(state)
            else:
                logger.warning("The checkpoint has the state of %r, which this fit lacks.", name)
        hooks.context.epoch = self.epoch
        self._hooks = hooks
