"""Whatever the manual names or links to exists."""

import pkgutil
import re
from pathlib import Path

from fedsim import Experiment
from fedsim.experiment.sections import dotted_keys
from tests.docs.manual import PAGES, SPANS, blocks
from tools.docs import ROOT

PACKAGE = ROOT / "fedsim"
PACKAGES = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
FOR_CONTRIBUTORS = ("architecture.md",)


def spans(pattern):
    found = [span for span in SPANS if re.fullmatch(pattern, span.text)]
    assert found
    return found


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def anchors(path):
    tokens = PAGES[path]
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    texts = [re.sub(r"\]\(.*?\)", "", title).lower() for title in titles]
    return {re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in texts}


def links():
    for path, tokens in PAGES.items():
        for child in (child for token in tokens for child in token.children or ()):
            target = child.attrs.get("href") or child.attrs.get("src")
            if target and not target.startswith("http"):
                file, _, anchor = target.partition("#")
                yield path, (path.parent / file).resolve() if file else path, anchor


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page, file, anchor in links()
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    linked = {file for page, file, _ in links() if page.name == "README.md"}
    assert PAGES.keys() - linked == {ROOT / "README.md"}


def test_paths_exist():
    """From the repository's root, or from the package. `:Name` follows a module's path."""

    def exists(text):
        file, _, name = text.partition(":")
        found = [path for base in (PACKAGE, ROOT) for path in base.glob(file.rstrip("/"))]
        if not (found and name):
            return bool(found)
        module = ".".join(found[0].relative_to(ROOT).with_suffix("").parts)
        return resolves(f"{module.removesuffix('.__init__')}:{name}")

    folders = "|".join([*PACKAGES, "fedsim", "experiments", "tests", "tools", "docs", r"\.ci"])
    named = spans(rf"({folders})/[\w./*:-]*")
    named += [span for span in spans(r"[\w/]+\.py(:[\w.]+)?") if span.page in FOR_CONTRIBUTORS]
    assert [f"{span}: {span.text}" for span in named if not exists(span.text)] == []


def test_python_names_exist():
    named = spans(r"(fedsim|flwr)(\.\w+)+(\(.*)?")
    assert [span.text for span in named if not resolves(span.text.partition("(")[0])] == []


def test_keys_exist():
    keys = dotted_keys(Experiment)
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")

    def exists(key):
        parent, _, name = key.rpartition(".")
        is_open = keys.get(parent) and keys[parent].model_config["extra"] == "allow"
        return key in keys or (is_open and re.search(rf"`{name}[ `]", reference))

    tables = "|".join(key for key, table in keys.items() if table and "." not in key)
    named = spans(rf"({tables})(\.[a-z_]+)+( = .*)?")
    files = (".toml", ".safetensors", ".json", ".csv", ".py")
    unknown = {span.text for span in named if not exists(span.text.partition(" ")[0])}
    # `client` and `server` are also the arguments of a client method.
    unknown -= {"client.state", "client.metrics", "server.metrics"}
    assert {text for text in unknown if Path(text).suffix not in files} == set()


def test_the_diagram_has_every_package():
    (diagram,) = blocks("diagram", "architecture.md")
    rows = [re.split(r"\s\s", line.strip())[0] for line in diagram.text.splitlines()]
    assert set(re.findall(r"\w+", " ".join(rows))) == PACKAGES
