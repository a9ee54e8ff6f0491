"""`fedsim deploy init`: a folder for the server, and one for each site."""

import json
import logging
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomli_w
import torch
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from fedsim.data.builtin.sources import BUILT_IN
from fedsim.data.tables.files import is_table
from fedsim.deploy import keys
from fedsim.deploy.bundle import write_app, write_experiment
from fedsim.deploy.deployable import deployable
from fedsim.deploy.folders import AUTHORITY, SERVER_FORMAT, SITE_FORMAT, ServerFolder, SiteFolder
from fedsim.deploy.outline import MOST_SITES, Outline, check_names
from fedsim.deploy.own_data import refuse_normalizing
from fedsim.deploy.server import proxy
from fedsim.deploy.server.server_app import try_out
from fedsim.deploy.site import signing
from fedsim.deploy.site.ledger import SiteLedger
from fedsim.errors import InputError, cannot_write, suggestion
from fedsim.experiment import Experiment
from fedsim.files import write_atomically
from fedsim.preparation.data import load_federation
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import rules_for
from fedsim.privacy.planning import plan_type
from fedsim.privacy.restrictions import refuse_learnt_encoding

logger = logging.getLogger(__name__)

_MOST_REHEARSED = 32
_TERMS = "\n# This site's own terms, over all runs. No setting of the server's overrides them.\n"


def set_up(
    experiment: Experiment,
    out: Path,
    hosts: list[str],
    ports: tuple[int, int],
    sites: Sequence[str] = (),
    own_keys: Mapping[str, Path] | None = None,
    is_rehearsal: bool = False,
) -> tuple[str, ...]:
    """Returns the sites' names. `ports` are for them, and for the SuperLink on loopback."""
    deployable(experiment)
    check_empty(out)
    certificates = keys.make_certificates(hosts)
    given = {name: keys.read_public_key(path) for name, path in (own_keys or {}).items()}
    keys.check_distinct(given)
    with tempfile.TemporaryDirectory() as scratch:
        experiment, outline = _outlined(experiment, tuple(sites), Path(scratch))
        for name in given.keys() - set(outline.sites):
            raise InputError(
                f"--public-key: no site is {name!r}. {suggestion(name, outline.sites)}"
            )
        most = _MOST_REHEARSED if is_rehearsal else MOST_SITES
        if len(outline.sites) > most:
            raise InputError(
                f"data.clients: each of these {len(outline.sites):,} would be a node with "
                f"processes of its own. Use at most {most:,}, or simulate them with fedsim run."
            )
        try_out(experiment, outline)
        at_sites = experiment if is_rehearsal else without_source(experiment)
        try:
            server = _folder(out / "server", certificates.authority)
            _write_server(server, certificates, hosts, ports)
            write_app(experiment, outline, server / "app")
            for name in outline.sites:
                site = out / "sites" / name
                write_site(
                    site, name, ServerFolder.open(server), at_sites, outline, given.get(name)
                )
            if is_rehearsal and experiment.server.secure_aggregation:
                _approve_each_other([SiteFolder.open(out / "sites" / n) for n in outline.sites])
        except OSError as error:
            raise InputError(cannot_write(error, out)) from error
    return outline.sites


def check_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"{out} is not empty, and may hold keys and ledgers. Choose another --out."
        )


def _approve_each_other(sites: list[SiteFolder]) -> None:
    """Whoever runs this knows every key, so real sites make their own."""
    fingerprints = {site.settings.name: signing.own_fingerprint(site) for site in sites}
    for site in sites:
        signing.approve(site, fingerprints)


def _outlined(
    experiment: Experiment, sites: tuple[str, ...], scratch: Path
) -> tuple[Experiment, Outline]:
    """With a schema and the sites' names, no data is read."""
    data = experiment.data
    check_names(sites)
    if data.schema and sites:
        return experiment, Outline.of_schema(data, sites)

    objects = Objects(data_rules=rules_for(experiment))
    federation, _ = load_federation(data, objects, experiment.seed, torch.device("cpu"))
    refuse_learnt_encoding(deployable(experiment), federation)
    numbered = map(str, range(federation.train.num_clients))
    names = (re.sub(r"[^\w.-]+", "-", name) for name in federation.client_names or numbered)
    sites = sites or tuple(name.strip(".-")[:64] for name in names)
    check_names(sites)
    if data.source and is_table(data.source) and not data.schema:
        learnt = federation.schema_without_counts or {}
        write_atomically(scratch / "schema.json", json.dumps(learnt, indent=2) + "\n")
        experiment = experiment.updated({"data.schema": str(scratch / "schema.json")})
        logger.warning(
            "The schema was learnt from %s, and is taken to be public: every site gets a copy, "
            "and no epsilon covers it. To avoid that, name one in data.schema.",
            data.source,
        )
    return experiment, Outline.of(federation, sites)


def without_source(experiment: Experiment) -> Experiment:
    """Paths on this machine mean nothing at a site. A built-in source is everywhere."""
    if experiment.data.source in BUILT_IN:
        return experiment
    refuse_normalizing(experiment.data)
    return experiment.updated(dict.fromkeys(("data.source", "data.test", "data.validation")))


def _folder(path: Path, authority: bytes) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    write_atomically(path / AUTHORITY, authority)
    return path


def _write_server(
    folder: Path, certificates: keys.Certificates, hosts: list[str], ports: tuple[int, int]
) -> None:
    settings = {"format": SERVER_FORMAT, "port": ports[0], "control_port": ports[1]}
    write_atomically(folder / "server.toml", tomli_w.dumps(settings))
    write_atomically(folder / proxy.CONFIGURATION, proxy.configuration(hosts, *ports))
    write_atomically(folder / "server.crt", certificates.server)
    keys.write_secret(folder / "server.key", certificates.server_key)
    (folder / "keys").mkdir()


def write_site(
    folder: Path,
    name: str,
    server: ServerFolder,
    experiment: Experiment,
    outline: Outline,
    key: EllipticCurvePublicKey | None,
) -> None:
    """Its folder, and its public key in the server's."""
    write_experiment(experiment, outline, _folder(folder, (server.path / AUTHORITY).read_bytes()))
    host = keys.read_certificate(server.path / "server.crt").host
    address = f"{f'[{host}]' if ':' in host else host}:{server.settings.port}"
    text = tomli_w.dumps({"format": SITE_FORMAT, "name": name, "server": address})
    if experiment.server.secure_aggregation:
        text += "secure_aggregation = true  # this site declines any run without it\n"
    privacy = experiment.privacy
    if privacy and plan_type(experiment).clients_add_noise and privacy.noise_multiplier != 0:
        terms = privacy.model_dump(include={"level", "epsilon", "delta"}, exclude_none=True)
        if privacy.noise == "shared":
            honest = privacy.honest_sites or len(outline.sites)
            terms |= {"honest_sites": honest, "against": "server"}
        text += _TERMS + tomli_w.dumps({"privacy": terms})
    write_atomically(folder / "site.toml", text)
    SiteLedger.create(folder / "ledger.jsonl")
    if key is None:
        secret, key = keys.make_node_key()
        keys.write_secret(folder / "node.key", secret)
    write_atomically(server.key_of(name), keys.public_line(key))
