"""The steps that each account has been charged, written down before they are taken."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.errors import InputError, describe, refuse_newer
from fedsim.files import AppendLog, json_line, parse_json

FORMAT = 2  # which adds statistics. A ledger with none is written as format 1


class Ledger:
    """On disk it is JSON Lines: a header, then a line for each round that was begun.

    With seeded noise, a round that is played again releases nothing new, and is charged once.
    With secure noise it is charged again.

    Steps of statistics are charged to every account: the scales' in the header, and each scored
    model's in a line of its own.
    """

    def __init__(self, accounts: int, secure: bool) -> None:
        self.steps = np.zeros(accounts, dtype=np.int64)
        self.statistics_steps = 0
        self._secure = secure
        self._log: AppendLog | None = None  # once it is open
        self._length = 0  # of the lines on disk that `read` took up

    def read(self, path: Path, rounds_done: int, at_least: np.ndarray) -> None:
        """Take up the spend of a resumed run. Its checkpoint knows of `at_least`."""
        whole, torn = AppendLog(path).read()  # a torn line is a round whose updates never left
        lines = whole.split(b"\n")[:-1]
        try:
            refuse_newer(path, parse_json(lines[0])["format"] if lines else FORMAT, FORMAT)
            # Zeros may cover rounds that did leave. With seeded noise that is safe: those up to the
            # checkpoint are checked against it, and later ones are played and charged again.
            if self._secure and b"\0" in torn:
                raise ValueError("its end is zeroed")
            self._take_up(lines, rounds_done, at_least)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{path} is damaged, so the spend is unknown: {describe(error)}"
            ) from error

    def _take_up(self, lines: list[bytes], rounds_done: int, at_least: np.ndarray) -> None:
        self._length = len(lines[0]) + 1 if lines else 0
        for line in lines[1:]:
            entry = parse_json(line)
            if entry["round"] > rounds_done and not self._secure:
                break  # it is written again as it is played again
            if "statistics_steps" in entry:
                self._add_statistics(entry["statistics_steps"])
            else:
                self._add(entry["accounts"], entry["steps"])
            self._length += len(line) + 1
        if (self.steps < at_least).any():
            raise ValueError("it lacks steps that the checkpoint has")

    def _add(self, accounts: Sequence[int], steps: Sequence[int]) -> None:
        if len(accounts) != len(steps) or min([*accounts, *steps], default=0) < 0:
            raise ValueError("a round's accounts or steps are not valid")
        # Unlike +=, this counts an account twice if it is named twice.
        np.add.at(self.steps, np.array(accounts, np.int64), np.array(steps, np.int64))

    def _add_statistics(self, steps: int) -> None:
        if type(steps) is not int or steps < 0:
            raise ValueError("the steps of a statistic are not valid")
        self.statistics_steps += steps

    def open(self, path: Path, header: dict[str, Any]) -> None:
        self._log = AppendLog(path)
        if self._length:
            self._log.cut(self._length)
        else:
            format = FORMAT if "statistics" in header else 1
            self._log.replace(json_line({"format": format, **header}), durably=True)

    def charge(self, round: int, accounts: Sequence[int], steps: Sequence[int]) -> None:
        if self._log:
            entry = {"round": round, "accounts": list(accounts), "steps": list(steps)}
            # A seeded line that a power cut loses is written again.
            self._log.append(json_line(entry), durably=self._secure)
        self._add(accounts, steps)

    def charge_statistics(self, round: int, steps: int) -> None:
        if self._log:
            self._log.append(json_line({"round": round, "statistics_steps": steps}), durably=True)
        self._add_statistics(steps)

    def sync(self) -> None:
        if self._log:
            self._log.sync()
