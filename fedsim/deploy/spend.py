"""What a site says of its terms, and of its ledger's totals over all runs."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedsim.deploy.folders import DEFAULT_DELTA

Epsilon = Annotated[float, Field(ge=0)]
# Why no figure covers all that has left: some had no noise of the site's, some protected persons
# and some examples, some was at the other level, or an earlier fedsim read the rows.
Gap = Literal["no noise", "two units", "other level", "earlier fedsim"]


class Spend(BaseModel):
    """It follows from the site's terms, its runs' settings and the sizes that it told in them."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    requires: Literal["sample", "local"] | None = None  # the level of its terms
    budget: Epsilon | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = DEFAULT_DELTA
    level: Literal["sample", "local"] | None = None  # of `epsilon`
    epsilon: Epsilon | None = None  # against the server
    has_shared_noise: bool = False
    epsilon_if_all_collude: Epsilon | None = None  # under shared noise, if it is finite
    gap: Gap | None = None
