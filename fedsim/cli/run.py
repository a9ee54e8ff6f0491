"""`fedsim run`."""

import os

from fedsim.cli.common import (
    Assignments,
    ExperimentFile,
    Out,
    Resume,
    say,
    say_guarantee,
    working_on,
)


def run(
    file: ExperimentFile, assignments: Assignments = None, out: Out = None, resume: Resume = False
) -> None:
    """Simulate an experiment's clients on one device, and leave a run folder."""
    with working_on(file, assignments) as experiment:
        from fedsim.results.folder import default_folder
        from fedsim.results.metrics import measured
        from fedsim.simulation import simulate

        folder = out or default_folder(file.stem, resume)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:  # as torchrun sets
            from fedsim.distributed.running import run_on_ranks

            if (finished := run_on_ranks(experiment, folder, resume)) is None:
                return
        else:
            finished = simulate(experiment, out=folder, resume=resume)
    summary = finished.summary

    rounds = f"{summary['rounds']:,} round{'s' * (summary['rounds'] != 1)}"
    verb = "Finished" if summary["status"] == "finished" else "Spent the privacy budget on"
    say(f"{verb} {rounds} in {summary['seconds']:.1f} s.")
    if summary["status"] == "budget spent":
        say("To go on, raise privacy.epsilon and add --resume.")
    for split in ("validation", "test"):
        if values := measured(summary, split):
            scores = (f"{m.label} {m.show(value, decimals=2)}" for m, value in values.items())
            say(f"{split.capitalize()} {', '.join(scores)}.")
    if summary["privacy"]:
        say_guarantee(summary["privacy"]["guarantee"])
    say(f"Report: {folder / 'report.html'}")
