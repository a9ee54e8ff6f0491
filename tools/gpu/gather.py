"""Gather what the GPU check needs beside this checkout: wheels, and Fashion-MNIST."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fedsim.data.builtin.download import cache_of
from fedsim.data.builtin.mnist import SYSTEM_FOLDER
from fedsim.data.builtin.sources import load_source
from tools.gpu import KIT

MOST_BYTES = 60e6  # with the checkout, under 64 MB
DATA = "fashion-mnist"
WANTED = ("fedsim", "pytest", "hypothesis")
ON_THE_HOST = ("torch", "numpy", "scipy", "pandas", "pyarrow", "scikit-learn", "matplotlib")
# Flower's own servers need these, and a simulation imports none.
FOR_DEPLOYMENT = ("uv", "alembic", "sqlalchemy", "uvicorn", "fastapi", "starlette")


def with_dependencies(names: Iterable[str], but: Iterable[str] = ()) -> set[str]:
    """As they are installed here."""
    found, left_out = [(name, "") for name in names], set(but)  # each with an extra of its own
    for name, extra in found:
        for needed in map(Requirement, requires(name) or ()):
            own = canonicalize_name(needed.name)
            if own not in left_out and (
                not needed.marker or needed.marker.evaluate({"extra": extra})
            ):
                found += {(own, each) for each in ("", *needed.extras)} - set(found)
    return {name for name, _ in found}


def carried() -> list[str]:
    """The very versions that the tests have run with here."""
    present = with_dependencies(ON_THE_HOST) - {"typing-extensions"}  # pydantic needs a new one
    names = with_dependencies(WANTED, but=[*present, *FOR_DEPLOYMENT]) - {"fedsim"}
    return [f"{name}=={version(name)}" for name in sorted(names)]


def gather(folder: Path, python: str, processor: str) -> None:
    platforms = [f"--platform=manylinux_2_{glibc}_{processor}" for glibc in range(5, 29)]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    download += ["--only-binary=:all:", f"--python-version={python}", *platforms]
    download += [f"--platform=manylinux2014_{processor}", "--dest", str(folder / "wheels")]
    subprocess.run([*download, *carried()], check=True)
    (folder / "python").write_text(python)

    load_source(DATA)  # which downloads it if need be, and checks it
    home = next(path for path in (SYSTEM_FOLDER / DATA, cache_of(DATA)) if path.is_dir())
    shutil.copytree(home, folder / "cache" / "fedsim" / DATA)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.gpu.gather", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the host's version")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:  # so that a failure keeps the last kit
        gather(new := Path(scratch, "kit"), arguments.python, arguments.processor)
        size = sum(path.stat().st_size for path in new.rglob("*"))
        if size > MOST_BYTES:
            sys.exit(f"The kit would be {size / 1e6:.0f} MB, above {MOST_BYTES / 1e6:.0f} MB.")
        shutil.rmtree(KIT, ignore_errors=True)
        shutil.move(new, KIT)
    print(f"{KIT} holds {size / 1e6:.0f} MB. Copy the checkout with it to the host, and there run:")
    print("  python3 -m tools.gpu.check")


if __name__ == "__main__":
    main()
