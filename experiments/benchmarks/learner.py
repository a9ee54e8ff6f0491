"""`Learner.fit` with its default callbacks beside a bare torch loop, on `lenet` at batch 64.

The two take turns in one process, because only a ratio taken in one run means anything. Batches
are on the device already, so that no loader hides the difference. The bare loop measures nothing.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedsim import Learner
from fedsim.models import lenet

BATCH_SIZE = 64
SHAPE = (1, 28, 28)
CLASSES = 10

Batches = list[tuple[Tensor, Tensor]]
Loop = Callable[[nn.Module, torch.optim.Optimizer, Batches], None]


def accuracy(scores: Tensor, y: Tensor) -> Tensor:
    return scores.argmax(dim=1) == y


def bare(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches) -> None:
    criterion = nn.CrossEntropyLoss()
    for x, y in batches:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()


def fitted(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches) -> None:
    criterion = nn.CrossEntropyLoss(reduction="none")
    Learner(model, criterion, accuracy, batches[0][0].device, optimizer).fit(batches)


def run(loop: Loop, batches: Batches) -> tuple[float, Tensor]:
    """Milliseconds a step, and the parameters reached, so that a fast wrong answer shows."""
    torch.manual_seed(0)
    model = lenet(SHAPE, CLASSES).to(batches[0][0].device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    started = time.perf_counter()
    loop(model, optimizer, batches)
    reached = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()  # waits for a GPU
    return 1000 * (time.perf_counter() - started) / len(batches), reached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()

    torch.manual_seed(0)
    x = torch.rand(options.steps, BATCH_SIZE, *SHAPE, device=options.device)
    y = torch.randint(CLASSES, (options.steps, BATCH_SIZE), device=options.device)
    batches = list(zip(x, y, strict=True))
    turns = [(run(bare, batches), run(fitted, batches)) for _ in range(1 + options.repeats)][1:]

    medians = [statistics.median(turn[side][0] for turn in turns) for side in (0, 1)]
    ratios = [ours / theirs for (theirs, _), (ours, _) in turns]
    gap = max(float((ours - theirs).abs().max()) for (_, theirs), (_, ours) in turns)
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads\n")
    print("| bare loop, ms a step | `fit`, ms a step | ratio (range) | largest gap in a weight |")
    print("| ---: | ---: | ---: | ---: |")
    print(
        f"| {medians[0]:.2f} | {medians[1]:.2f} | {statistics.median(ratios):.3f} "
        f"({min(ratios):.3f} to {max(ratios):.3f}) | {gap:.1g} |"
    )


if __name__ == "__main__":
    main()
