"""What the server and the sites agree on beforehand: who takes part, and how an example looks."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from fedsim.data.federation import Federation, Target, row_shape
from fedsim.deploy.formats import check_format
from fedsim.errors import InputError, describe
from fedsim.experiment.settings import DataSettings
from fedsim.files import parse_json, write_atomically

FORMAT = 1
OUTLINE = "outline.json"
SPLITS = ("train", "test", "validation")
MOST_SITES = 1000

_NAME = re.compile(r"\w[\w.-]{0,63}")


def check_names(sites: Sequence[str]) -> None:
    seen = set()
    for name in sites:
        if not _NAME.fullmatch(name) or name.casefold() in seen:
            raise InputError(
                f"--site: {name!r} cannot name a site's folder. Give each its own name, of up to "
                "64 letters, digits, dots and dashes."
            )
        seen.add(name.casefold())


class Form(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, batch: Tensor, longest: int | None = None) -> Self:
        return cls(shape=row_shape(batch, longest), dtype=str(batch.dtype).removeprefix("torch."))

    def __repr__(self) -> str:
        return f"{self.shape} of {self.dtype}"


class Outline(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FORMAT
    sites: tuple[str, ...]  # in the order of their clients' numbers
    inputs: Form | dict[str, Form]
    label: Form
    target: Target
    at_server: tuple[str, ...]  # of "test" and "validation"; sites hold out the others
    public: tuple[str, ...] = ()  # those of them that hold none of the sites' rows

    @classmethod
    def of(cls, federation: Federation, sites: tuple[str, ...], is_ragged: bool = False) -> Self:
        (x, y), longest = federation.train.sample(1), federation.train.longest or is_ragged
        inputs = Form.of(x) if isinstance(x, Tensor) else {k: Form.of(x[k], longest) for k in x}
        return cls(
            sites=sites,
            inputs=inputs,
            label=Form.of(y, None if y.is_floating_point() else longest),
            target=federation.target,
            at_server=tuple(split for split in SPLITS if split in federation.separate),
            public=tuple(sorted(federation.public)),
        )

    @classmethod
    def of_schema(cls, data: DataSettings, sites: tuple[str, ...]) -> Self:
        """It reads no rows."""
        from fedsim.data.tables.schema import read_schema  # imports pandas

        assert data.schema is not None
        schema = read_schema(Path(data.schema))
        target = schema.target
        numbers = Form(shape=(target.outputs,), dtype="float32")
        at_server = tuple(split for split in ("test", "validation") if getattr(data, split))
        return cls(
            sites=sites,
            inputs=Form(shape=(sum(each.width for each in schema.features),), dtype="float32"),
            label=Form(shape=(), dtype="int64") if target.kind == "class" else numbers,
            target=target,
            at_server=at_server,
            public=() if data.client_column else at_server,  # its rows may name the sites
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / OUTLINE
        try:
            content = parse_json(path.read_bytes())
            check_format(path, content, FORMAT)
            return cls.model_validate(content)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is missing or damaged: {describe(error)}.") from None

    def write(self, folder: Path) -> None:
        write_atomically(folder / OUTLINE, self.model_dump_json(indent=2) + "\n")

    def among(self, sites: Sequence[str]) -> Self:
        """With other members."""
        return self.model_copy(update={"sites": tuple(sites)})

    @property
    def is_ragged(self) -> bool:
        """Whether its texts may have any length."""
        forms = self.inputs.values() if isinstance(self.inputs, dict) else ()
        return any(-1 in form.shape for form in forms)

    def check(self, federation: Federation, source: str) -> None:
        """A site may lack the last classes: the others then keep their numbers."""
        found, wanted = Outline.of(federation, self.sites, self.is_ragged), self.target
        kept = (
            found.target.outputs if wanted.kind in ("class", "tokens", "pixels") else wanted.outputs
        )
        fewer = replace(wanted, outputs=min(kept, wanted.outputs), classes=wanted.classes[:kept])
        for what, own, agreed in (
            ("inputs", found.inputs, self.inputs),
            ("labels", found.label, self.label),
            ("classes", found.target.classes, fewer.classes),
            ("targets", found.target, fewer),
        ):
            if own != agreed:
                raise InputError(
                    f"{source}: its {what} are {own!r}, and the experiment's are {agreed!r}."
                )

    def digest(self, folder: Path) -> str:
        """Of this and the schema beside it, on which the meaning of every input rests."""
        schema = folder / "schema.json"
        content = self.model_dump_json().encode() + (
            schema.read_bytes() if schema.exists() else b""
        )
        return hashlib.sha256(content).hexdigest()
