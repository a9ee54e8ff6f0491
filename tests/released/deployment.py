"""Two sites with tables of their own, in this process."""

from pathlib import Path

from tests.deploy.post import Post
from tests.released.cases import DEPLOYED, DEPLOYED_AT, experiment


def deployment():
    data = {site: Path("visits", f"{site}.csv").resolve() for site in DEPLOYED_AT}
    return Post(Path("deployment").resolve(), experiment(DEPLOYED), data, sites=DEPLOYED_AT)
