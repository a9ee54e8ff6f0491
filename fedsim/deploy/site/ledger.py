"""All that a deployed site has released, over every run, and the budget that it holds them to."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from fedsim.deploy.formats import check_format
from fedsim.errors import InputError, describe
from fedsim.files import AppendLog, create_durably, json_line, parse_json
from fedsim.privacy import accounting
from fedsim.privacy.accounting import skellam

FORMAT = 1

_OPTIONAL = ("of_persons", "honest_sites", "coordinates")  # a line has them only where they apply

Spend = Counter[tuple[float, float]]  # the steps taken at each sample rate and noise multiplier

_AFFORDABLE: dict[tuple[float, float], Spend] = {}  # the last that was found so, for each budget


@dataclass(frozen=True)
class Release:
    run: str
    round: int
    level: str | None  # none if an update or scores left with no noise of the site's
    sample_rate: float = 1.0
    noise_multiplier: float = 0.0
    steps: int = 1
    of_persons: bool = False  # whether the sample level clipped persons, and not examples
    # Under shared noise. The site's own share has a variance of 1 / honest_sites of the whole.
    honest_sites: int | None = None
    coordinates: int | None = None

    def __post_init__(self) -> None:
        accounting.check(
            sample_rate=self.sample_rate, noise_multiplier=self.noise_multiplier, steps=self.steps
        )
        shared = self.honest_sites, self.coordinates
        if shared != (None, None) and not all(type(n) is int and n > 0 for n in shared):
            raise ValueError("honest_sites and coordinates must both be counts")

    def kind(self, against: str) -> skellam.Kind:
        """Against everyone, only the site's own share of the noise counts."""
        shares = self.honest_sites if self.honest_sites and against == "everyone" else 1
        return self.sample_rate, self.noise_multiplier / math.sqrt(shares), self.coordinates


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Several site folders may share a ledger, and must not both spend the last of a budget."""
    while True:
        real = path.resolve()
        with FileLock(real.with_name(f".{real.name}.lock")):
            if path.resolve() == real:  # else it was moved while this one waited
                yield
                return


class SiteLedger:
    """JSON Lines: a header, then a line for each update. Charge it only while it is `locked`."""

    def __init__(self, path: Path) -> None:
        self._log = AppendLog(path)
        with self._reading():
            whole, unended = self._log.read()
            if b"\0" in unended:  # zeros may cover updates that did leave
                raise ValueError("its end is zeroed")
            first, _, rest = whole.partition(b"\n")
            header, lines = parse_json(first), rest.split(b"\n")[:-1]
        check_format(path, header, FORMAT)
        self._missing_newline = b""
        # A torn line's update never left. A whole one may have lost only its newline, to an editor.
        if unended.rstrip().endswith(b"}"):
            lines.append(unended)
            self._log.length += len(unended)
            self._missing_newline = b"\n"
        with self._reading():
            self.releases = [Release(**parse_json(line)) for line in lines]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"{self._log.path} is missing or damaged, so the site's spend is unknown: "
                f"{describe(error)}. Restore it."
            ) from error

    @staticmethod
    def create(path: Path) -> None:
        create_durably(path, json_line({"format": FORMAT}))

    def charge(self, release: Release) -> None:
        line = {key: v for key, v in asdict(release).items() if v or key not in _OPTIONAL}
        self._log.append(self._missing_newline + json_line(line), durably=True)
        self._missing_newline = b""
        self.releases.append(release)

    def spend(self, level: str) -> Spend:
        """Levels protect different things, so they are never added together."""
        spend: Spend = Counter()
        for release in self.releases:
            if release.level == level:
                spend[release.sample_rate, release.noise_multiplier] += release.steps
        return spend

    def mixes_units(self, *more: Release) -> bool:
        """Steps that clip examples do not cover a person, nor the other way round."""
        return len({r.of_persons for r in (*self.releases, *more) if r.level == "sample"}) > 1

    def has_shared_noise(self, level: str) -> bool:
        return any(each.honest_sites for each in self.releases if each.level == level)

    def shared_epsilon(self, against: str, delta: float, *more: Release) -> float:
        """Of the sample level, once any of its noise is shared. It covers Gaussian steps too."""
        spend = Counter[skellam.Kind]()
        for release in (*self.releases, *more):
            if release.level == "sample":
                spend[release.kind(against)] += release.steps
        return skellam.epsilon(spend, delta)

    def affords(self, release: Release, planned: int, epsilon: float, delta: float) -> bool:
        """Whether the spend stays within the budget. The run hopes for `planned` steps more."""
        assert release.level is not None
        kind, spent = (release.sample_rate, release.noise_multiplier), self.spend(release.level)
        # The accountant takes seconds, so a whole plan is priced once, and noted if it fits.
        if spent + Counter({kind: release.steps}) <= _AFFORDABLE.get((epsilon, delta), Counter()):
            return True
        for steps in sorted({max(int(planned), release.steps), release.steps}, reverse=True):
            wanted = spent + Counter({kind: steps})
            if accounting.joint_epsilon(wanted, delta) <= epsilon:
                _AFFORDABLE[epsilon, delta] = wanted
                return True
        return False
