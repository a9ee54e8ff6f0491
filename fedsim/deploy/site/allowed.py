"""An experiment as a site takes it: as data, which names only what is built in or approved."""

import hashlib
import io
import json
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim import callbacks, models
from fedsim.clients import methods
from fedsim.deploy.bundle import EXPERIMENT, MODULE, MODULE_TEXT
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.protocol import Refusal
from fedsim.deploy.site import approval
from fedsim.deploy.site.approval import Request
from fedsim.errors import quoted
from fedsim.experiment import Experiment, corrections
from fedsim.experiment.loader import CODE_KEYS
from fedsim.experiment.settings import TopLevelSettings
from fedsim.learning.optimizers import CONFIGS
from fedsim.learning.torch_optimizers import BY_NAME
from fedsim.rounds import compressors
from fedsim.text import read_text
from fedsim.user_code import split_reference

_BUILT_IN: dict[str, Mapping[str, Any]] = {
    "model": models.BUILT_IN,
    "client.optimizer": CONFIGS | BY_NAME,
    "client.method": methods.BUILT_IN,
    "client.callbacks": callbacks.BUILT_IN,
    "client.compression": compressors.BUILT_IN,
}
_INSTALLED = "installed"  # the folder from which approved code runs
_MOST_BYTES, _MOST_FILES = 64 * 2**20, 10_000  # of a bundle, unpacked
_PLAIN_PATH = re.compile(r"\w[\w .-]*(/\w[\w .-]*)*")  # which stays under the folder that it is in


@dataclass(frozen=True)
class _Setting:
    """One that names something to call."""

    key: str
    table: dict[str, Any]  # the part of the experiment that holds it
    entry: str

    @property
    def value(self) -> str:
        return self.table[self.entry]

    @property
    def options(self) -> dict[str, Any]:
        own = ("name", "loss", "metric") if self.key == "model" else ("name",)
        is_named = self.entry == "name"
        return {k: v for k, v in self.table.items() if is_named and k not in own}

    def request(self, folder: Path = Path()) -> Request:
        return Request.of(self.key, str(folder / self.value), self.options)


def _settings(table: dict[str, Any], prefix: str = "") -> Iterator[_Setting]:
    for entry, value in table.items():
        key = prefix + entry
        if isinstance(value, str) and key.removesuffix(".name") in CODE_KEYS:
            yield _Setting(key.removesuffix(".name"), table, entry)
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield from _settings(item, f"{key}.")


def _for_clients(experiment: Experiment) -> dict[str, Any]:
    """A site reads its data by its own settings, and never makes the server's parts."""
    return experiment.model_dump(include={"model", "client"}, exclude_unset=True)


def code_in(experiment: Experiment) -> list[Request]:
    """What a run of it asks of a site."""
    settings = _settings(_for_clients(experiment))
    return [each.request() for each in settings if split_reference(each.value)]


def data_code_in(experiment: Experiment) -> list[Request]:
    """What a site's own copy names to make rows, for a site that is given no data."""
    settings = _settings(experiment.model_dump(include={"data"}))
    return [each.request() for each in settings if split_reference(each.value)]


def check_approved(site: SiteFolder, requests: list[Request]) -> None:
    if site.needs_approval and (waiting := approval.unapproved(site, requests)):
        approval.keep_for_review(site, waiting)
        keys = ", ".join(dict.fromkeys(request.key for request in waiting))
        raise Refusal(f"it has not approved the code of {keys}. There, run fedsim deploy approve")


def digest(experiment: Experiment) -> str:
    """Of all that decides a client's update, wherever its code lies."""
    tables = _for_clients(experiment)
    requests = [(each, each.request()) for each in _settings(tables) if split_reference(each.value)]
    for setting, request in requests:
        setting.table[setting.entry] = request.hash
    rounds = experiment.rounds if experiment.client.schedule else None  # else a resume may add some
    slots = experiment.privacy and experiment.privacy.microbatch_size
    text = json.dumps([tables, experiment.seed, rounds, slots], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def receive(site: SiteFolder, bundle: bytes) -> tuple[Experiment, list[Request]]:
    """The experiment in a Flower bundle, with its code at approved copies. Nothing in it runs."""
    with tempfile.TemporaryDirectory() as scratch:
        names = _unpack(bundle, folder := Path(scratch))
        # Not `Experiment.load`, which would look the server's paths up on this machine.
        text = read_text(folder / EXPERIMENT)
        experiment = Experiment(**corrections.normalized(corrections.parse(text), TopLevelSettings))
        tables = _for_clients(experiment)
        settings = [each for each in _settings(tables) if _names_code(each, names, site)]
        requests = [each.request(folder) for each in settings]
    check_approved(site, requests)
    _forget_modules(site.path / _INSTALLED)
    for setting, request in zip(settings, requests, strict=True):
        setting.table[setting.entry] = f"{request.write(site.path / _INSTALLED)}/{request.function}"
    return experiment.updated(tables), requests


def _unpack(bundle: bytes, folder: Path) -> set[Path]:
    """Returns the files in it."""
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        files = archive.infolist()
        if len(files) > _MOST_FILES or sum(file.file_size for file in files) > _MOST_BYTES:
            raise Refusal(f"the app has over {_MOST_FILES:,} files or {_MOST_BYTES >> 20} MiB")
        names = set(archive.namelist())
        if not {EXPERIMENT, MODULE} <= names or archive.read(MODULE) != MODULE_TEXT.encode():
            raise Refusal("the app is not fedsim's own, and it runs no other")
        archive.extractall(folder)  # which keeps every name inside, and makes no links
    return {file.relative_to(folder) for file in folder.rglob("*.py")}


def _names_code(setting: _Setting, sent: set[Path], site: SiteFolder) -> bool:
    """Else it is built in. Anything other than these two is refused."""
    if reference := split_reference(setting.value):
        if reference[0] not in sent:
            raise Refusal(f"{setting.key} names a file that did not come with the experiment")
        return True
    if setting.value not in _BUILT_IN.get(setting.key, ()):
        raise Refusal(f"{setting.key} names {quoted(setting.value)}, which is not part of fedsim")
    if site.needs_approval and setting.key == "client.callbacks":
        _check_callback(setting, site)
    return False


def _check_callback(setting: _Setting, site: SiteFolder) -> None:
    # The others act on the site's exact loss, which its time to reply or a failure could show.
    if site.settings.privacy and setting.value != "GradientClipping":
        raise Refusal(f"under its terms it runs no {setting.value}")
    if not _PLAIN_PATH.fullmatch(str(setting.options.get("path", "log"))):
        raise Refusal(f"{setting.key} may write only to a plain name under the run's own folder")


def _forget_modules(folder: Path) -> None:
    """The worker stays up, and an earlier run's module may have the name of this one's."""
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if module else None
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        if any(str(place).startswith(str(folder)) for place in places):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(str(folder))]
    sys.path_importer_cache.clear()
