import re
import tomllib

import pytest

import fedsim
from tools.docs import ROOT, reference

PAGE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
ROWS = {key: cells for key, *cells in re.findall(r"^\| `(\S+)` \| (.*?) \|(.*?)\| .", PAGE, re.M)}


def test_the_page_is_current():
    assert reference.page() == PAGE, "Run: make docs"


def test_it_has_every_key_of_pydantics_own_schema():
    schema = fedsim.Experiment.model_json_schema()

    def keys(table, prefix=""):
        for name, field in table["properties"].items():
            yield prefix + name
            for way in field.get("anyOf", [field]):
                if "$ref" in way:
                    yield from keys(schema["$defs"][way["$ref"].split("/")[-1]], f"{prefix}{name}.")

    assert {key for key in keys(schema) if key not in ROWS} == set()
    assert "server.schedule.warmup" in keys(schema)


def test_its_defaults_change_nothing():
    tables = {"privacy": {"level": "sample", "epsilon": 1.0}, "faults": {}, "deploy": {}}
    tables |= {"data.synthetic": {}, "client.schedule": {}, "server.optimizer": {}}
    plain = fedsim.Experiment().updated(tables | {"server.schedule": {}})
    shown = {key: default.strip(" `") for key, (_, default) in ROWS.items() if "`" in default}
    defaults = {key: tomllib.loads(f"x = {text}")["x"] for key, text in shown.items()}
    assert len(defaults) > 30
    assert plain.updated(defaults).model_dump() == plain.model_dump()


@pytest.mark.parametrize(
    ("key", "takes"),
    [
        ("data.test_fraction", "number ≥ 0 and < 1"),
        ("data.label", "text, integer, list"),
        ("data.test", "path, `file.py:name`"),
        ("privacy.clip", 'number > 0, `"adaptive"`'),
        ("client.schedule", 'table, name, `"none"`'),
    ],
)
def test_types_in_words(key, takes):
    assert ROWS[key][0] == takes
