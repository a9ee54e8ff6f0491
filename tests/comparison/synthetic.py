"""Comparison folders whose numbers are known."""

import numpy as np

from fedsim.comparison.plan import Plan, PlannedArm, claiming
from fedsim.comparison.results import load_results
from tests.results.synthetic import clients_table, private_summary, rounds_table, write_run

ACCURACY = {
    "plain": [0.90, 0.94, 0.89],
    "clipping": [0.88, 0.93, 0.86],
    "epsilon-1": [0.60, 0.71, 0.64],
    "epsilon-8": [0.85, 0.87, 0.83],
}
SPENT = {"epsilon-1": [0.98, 0.99001, 0.97], "epsilon-8": [7.9, 7.8, 7.7]}


def write_comparison(folder, *, seeds=3, variant=None, secure=False, summaries=None, target=None):
    """`summaries` changes the runs at some `(treatment, seed)`. None leaves the run out."""
    suffix = "".join(f", {key}={value}" for key, value in (variant or {}).items())
    private = {"privacy.level": "sample", "privacy.secure": secure}
    arms = [
        PlannedArm(
            name=treatment + suffix,
            treatment=treatment,
            variant=variant or {},
            folder=treatment,
            reference="plain" + suffix,
            unshared=[],
            settings={"rounds": 4} | ({} if treatment == "plain" else private),
            contents=[],
        )
        for treatment in ACCURACY
    ]
    with claiming(folder, Plan(list(range(seeds)), arms, target=target), {}, resume=False):
        for arm in arms:
            (folder / arm.folder).mkdir()
            for seed in range(seeds):
                if (changes := (summaries or {}).get((arm.treatment, seed), {})) is not None:
                    _write_run(folder / arm.run_folder(seed), arm.treatment, seed, changes)
    return load_results(folder)


def _write_run(folder, treatment, seed, changes):
    accuracy, spent = ACCURACY[treatment][seed], SPENT.get(treatment, [None] * 3)[seed]
    rounds = rounds_table(4, evaluate_every=2)
    summary = {"test_accuracy": accuracy, "class_accuracy": {"<b>cat": accuracy, "dog": 0.5}}
    if treatment != "plain":
        summary |= private_summary(spent)
        rounds["clipped_share"] = 0.1 * (seed + 1)
    if spent:
        rounds = rounds.assign(
            epsilon=[np.nan, spent / 2, np.nan, spent], signal_to_noise=spent / 9
        )
    clients = clients_table(12).assign(test_accuracy=[*[1] * 8, np.nan, 0.5, 0.1 * seed, 0.3])
    write_run(folder, summary | changes, rounds=rounds, clients=clients)
