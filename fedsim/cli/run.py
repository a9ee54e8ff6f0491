"""`fedsim run`."""

import os

from fedsim.cli.common import Assignments, ExperimentFile, Out, Resume, say_result, working_on


def run(
    file: ExperimentFile, assignments: Assignments = None, out: Out = None, resume: Resume = False
) -> None:
    """Simulate an experiment's clients on one device, and write a run folder."""
    with working_on(file, assignments) as experiment:
        from fedsim.results.folder import output_folder
        from fedsim.simulation import simulate

        folder = output_folder(out, file.stem, resume)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:  # as torchrun sets
            from fedsim.distributed.run import run_on_ranks

            if run_on_ranks(experiment, folder, resume) is None:  # only rank 0 reports
                return
        else:
            simulate(experiment, out=folder, resume=resume)
    say_result(folder)
