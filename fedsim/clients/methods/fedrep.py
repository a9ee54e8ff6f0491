"""FedRep (Collins et al., arXiv 2102.07078): fit the client's head, then the shared body."""

from collections.abc import Sequence

from fedsim.clients.methods.method import CohortView, Steps, Training
from fedsim.clients.methods.options import Count, check_option
from fedsim.clients.methods.personalization import FedPer


class FedRep(FedPer):
    def __init__(self, local: Sequence[str] = (), head_epochs: int = 1) -> None:
        super().__init__(local)
        check_option("head_epochs", head_epochs, Count)
        self.head_epochs = head_epochs

    def fit_cohort(self, cohort: CohortView) -> Steps:
        head = list(cohort.state)
        body = [name for name in cohort.received if name not in head]
        fitted = yield Training(
            cohort.received | cohort.state, frozen=body, epochs=self.head_epochs
        )
        cohort.state = {name: fitted[name] for name in head}
        return Training(cohort.received | cohort.state, frozen=head)

    def total_steps(self, steps: int, epoch: int) -> int:
        return self.head_epochs * epoch + steps
