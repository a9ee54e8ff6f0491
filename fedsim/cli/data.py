"""`fedsim data`."""

from fedsim.cli.common import Assignments, ExperimentFile, Out, say, working_on
from fedsim.errors import InputError, RunError, cannot_write, counted


def data(file: ExperimentFile, assignments: Assignments = None, out: Out = None) -> None:
    """Show how a run would split the data among the clients, without training."""
    with working_on(file, assignments) as experiment:
        from fedsim.results.folder import output_folder
        from fedsim.results.report.holdings import holdings_table, write_holdings
        from fedsim.simulation.datasets import load_data

        folder = output_folder(out, f"{file.stem}-data", resume=False)
        if folder.is_dir() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty. Choose another --out.")
        table = load_data(experiment).table

    shown = holdings_table(table)
    seed = experiment.seed if experiment.data.seed is None else experiment.data.seed
    notes = [f"The split of seed {seed}."]
    if any(column.startswith("#") for column in shown.columns):
        notes.append("#NAME counts the training rows of a class.")
    if empty := int((table["examples"] == 0).sum()):
        notes.append(
            f"With no training rows, but still picked for cohorts: {counted(empty, 'client')}."
        )
    say(f"{shown.aligned()}\n\n{' '.join(notes)}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_holdings(folder, table, notes)
    except OSError as error:
        raise RunError(cannot_write(error, folder)) from error
    say(f"Report: {folder / 'report.html'}")
