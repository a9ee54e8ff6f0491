"""Run the GPU tests, the main job, the benchmarks and a profile, with no network and no pip."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tools.gpu import KIT, ROOT

SECONDS = 570  # for all parts, so that the whole check ends within ten minutes
_MACHINE = """
import os, sys, torch
print("Python", sys.version.split()[0], "torch", torch.__version__, "cores", os.cpu_count())
print("CUDA", torch.version.cuda, "cuDNN", torch.backends.cudnn.version())
print(torch.cuda.get_device_properties(0) if torch.cuda.is_available() else "No CUDA device")
torch.ones(1, device=sys.argv[1]).item()
"""


@dataclass(frozen=True)
class Part:
    name: str
    log: str  # several parts may share one
    share: int  # of the time. What a part leaves goes to those after it.
    arguments: Sequence[str]  # Python's


def parts(device: str, run: Path) -> list[Part]:
    def benchmark(options: str) -> list[str]:
        return ["-m", "experiments.benchmarks", "--device", device, *options.split()]

    job = ["-m", "fedsim", "run", "experiments/fashion_mnist.toml", "--out", str(run)]
    job += ["--set", f"device={device}", "--set", "engine=batched"]
    tests = ["-m", "pytest", "-v", "--tb=short", "-m", "gpu", "-p", "no:cacheprovider"]
    # Only their own files, since other tests import what a host lacks.
    tests += [str(f) for f in ROOT.glob("tests/**/test_*.py") if b"mark.gpu" in f.read_bytes()]
    peers = "--parts peers --partitions iid --rounds 3 --sides fedsim fastest loop pooled --models"
    return [
        Part("machine", "summary.txt", 4, ["-c", _MACHINE, device]),
        Part("main job", "job.log", 9, job),
        Part("tests", "tests.log", 16, tests),
        Part("loop and pooled, mlp", "benchmarks.log", 7, benchmark(f"{peers} mlp")),
        Part("loop and pooled, lenet", "benchmarks.log", 8, benchmark(f"{peers} lenet")),
        Part("Opacus", "benchmarks.log", 11, benchmark("--parts silos --repeats 2")),
        Part("profile", "profile.log", 9, benchmark("--parts waits")),
        Part(
            "ResNet and LSTM",
            "benchmarks.log",
            8,
            benchmark("--parts cliffs --models resnet20 lstm"),
        ),
    ]


def unpacked_kit(scratch: Path) -> dict[str, str]:
    """The environment in which Python finds the kit's packages, and fedsim its data."""
    if not KIT.is_dir():
        return {"PYTHONPATH": str(ROOT)}
    wanted, found = (KIT / "python").read_text(), "{}.{}".format(*sys.version_info)
    if wanted != found:
        sys.exit(f"{KIT} is for Python {wanted}. Gather it again with --python {found}.")
    for wheel in (KIT / "wheels").glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / "packages")
    shutil.copytree(KIT / "cache", scratch / "cache")
    path = os.pathsep.join([str(ROOT), str(scratch / "packages")])
    return {"PYTHONPATH": path, "XDG_CACHE_HOME": str(scratch / "cache")}


def run(part: Part, seconds: float, out: Path, environment: dict[str, str]) -> str:
    """How it ended. Whatever it started ends with it."""
    with (out / part.log).open("a") as log:
        print(f"# {part.name}", file=log, flush=True)
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            cwd=ROOT,
            env=os.environ | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"failed with status {status}" if status else "passed"


def run_all(todo: Sequence[Part], seconds: float, out: Path, environment: dict[str, str]) -> bool:
    """Whether all passed. summary.txt grows as each ends, in case the check itself is cut off."""
    deadline, outcomes = time.monotonic() + seconds, []
    for place, part in enumerate(todo):
        started = time.monotonic()
        allowed = (deadline - started) * part.share / sum(later.share for later in todo[place:])
        outcomes.append(run(part, allowed, out, environment))
        line = f"{part.name:<24}{time.monotonic() - started:4.0f} s  {part.log:<16}{outcomes[-1]}"
        print(line, flush=True)
        with (out / "summary.txt").open("a") as summary:
            print(line, file=summary)
    return all(outcome == "passed" for outcome in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser("python3 -m tools.gpu.check", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=ROOT / "runs" / "gpu-check", help="a new folder"
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses")
    arguments = parser.parse_args()
    out, device = arguments.out.resolve(), arguments.device
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        sys.exit(f"{out} is not an empty folder. Choose another --out.")
    with tempfile.TemporaryDirectory() as scratch:
        environment = unpacked_kit(Path(scratch)) | {
            "FEDSIM_TEST_DEVICE": device,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the host's plugins are none of ours
            "PYTHONUNBUFFERED": "1",
            # The host's packages may be read-only and not compiled, and many processes import them.
            "PYTHONPYCACHEPREFIX": str(Path(scratch, "bytecode")),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        out.mkdir(parents=True, exist_ok=True)
        passed = run_all(parts(device, Path(scratch, "run")), SECONDS, out, environment)
        for name in ("report.html", "rounds.csv"):
            with suppress(FileNotFoundError):  # job.log says why
                shutil.copy(Path(scratch, "run", name), out)
    print(f"Everything is in {out}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
