"""Record a release's promises. In a checkout of that release, with this folder copied in:

    python -m tests.released.record tests/released/format_1

What is recorded is never made again by later code: it stands for what users hold.
"""

import json
import logging
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import fedsim
from tests.released import cases
from tests.released.cases import experiment, result
from tests.released.deployment import deployment
from tests.released.inputs import write_inputs
from tests.released.interface import promises

WORKPLACE = Path("/tmp/study")  # stored settings name it
# Reports are large, and are drawn anew. Keys do not belong in a repository.
LEFT_OUT = shutil.ignore_patterns("report.html", ".*", "*.key", "*.crt", "keys", "__pycache__")


def stop_half_way(round):
    if round.number == 2:
        raise KeyboardInterrupt


def record_run(name, settings, stored):
    folder, stop = Path(name), None if name == "finished" else stop_half_way
    with suppress(KeyboardInterrupt):
        fedsim.simulate(experiment(settings), out=folder, on_round=stop, verbose=False)
    shutil.copytree(folder, stored / name, ignore=LEFT_OUT)
    before = result(fedsim.load_run(folder)), cases.predictions(folder)
    longer = experiment(settings | ({} if stop else {"rounds": 6}))
    resumed = fedsim.simulate(longer, out=folder, resume=True, verbose=False)
    return {"stored": before[0], "predictions": before[1], "resumed": result(resumed)}


def record_killed(stored):
    """A copy that is taken between the charge and the checkpoint is what a kill leaves."""
    fsync, folder = os.fsync, Path("killed")

    def copying(descriptor):
        fsync(descriptor)
        path = folder / "ledger.jsonl"
        if path.exists() and len(cases.ledger(path)) == 4 and not (stored / folder).exists():
            shutil.copytree(folder, stored / folder, ignore=LEFT_OUT)

    os.fsync = copying
    whole = fedsim.simulate(experiment(cases.KILLED), out=folder, verbose=False)
    os.fsync = fsync
    return {"epsilon": whole.summary["epsilon"]}


def record_comparison(stored):
    """Stopped after two of its three arms."""

    class Stop(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("[2/3]"):
                raise KeyboardInterrupt

    arguments = {"seeds": 1, "out": "comparison"}
    logging.getLogger("fedsim").addHandler(stop := Stop())
    with suppress(KeyboardInterrupt):
        fedsim.compare(experiment(cases.COMPARED), **arguments)
    logging.getLogger("fedsim").removeHandler(stop)
    shutil.copytree("comparison", stored / "comparison", ignore=LEFT_OUT)
    whole = fedsim.compare(experiment(cases.COMPARED), resume=True, **arguments)
    return {arm: result(runs[0]) for arm, runs in whole.runs.items()}


def record_deployment(stored):
    federation = deployment()

    def stop_in_round_three(name, message, reply):
        if len(cases.ledger(federation.site(name) / "ledger.jsonl")) == 4:
            raise KeyboardInterrupt
        return reply

    federation.meddle = stop_in_round_three
    with suppress(KeyboardInterrupt):
        federation.deploy()
    shutil.rmtree(federation.app)
    shutil.copytree(federation.home, stored / "deployment", ignore=LEFT_OUT)


def record_seeded(name, settings):
    return result(fedsim.simulate(experiment(settings), out=Path("seeded", name), verbose=False))


def write(path, results):
    """A line for each entry, with floats cut to what float32 holds."""
    short = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.8g}"))
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in short.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(stored):
    stored.mkdir()
    WORKPLACE.mkdir()
    os.chdir(WORKPLACE)
    write_inputs(WORKPLACE)
    results = {name: record_run(name, settings, stored) for name, settings in cases.STORED.items()}
    results |= {"killed": record_killed(stored), "comparison": record_comparison(stored)}
    cases.learner_epoch(save=stored / "learner.pt")
    write(stored / "stored.json", results | {"learner": cases.learner_epoch(stored / "learner.pt")})
    write(stored / "seeded.json", {n: record_seeded(n, each) for n, each in cases.SEEDED.items()})
    (stored / "interface.txt").write_text("\n".join(promises()) + "\n")
    record_deployment(stored)  # last, since its apps go on printing every notice
    shutil.rmtree(WORKPLACE)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
