"""Diagnostics of clipping. They see the data without noise, so epsilon does not cover them."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class ClipStatistics:
    """Running sums, which stay on the device until they are read."""

    units: Tensor | int = 0  # microbatches, or updates
    clipped: Tensor | int = 0
    signal: Tensor | float = 0.0  # the norms of the clipped sums that were noised
    noise: float = 0.0  # the expected norms of their noise

    def add(self, other: "ClipStatistics") -> None:
        self.units = self.units + other.units
        self.clipped = self.clipped + other.clipped
        self.signal = self.signal + other.signal
        self.noise += other.noise

    def on_host(self) -> "ClipStatistics":
        return ClipStatistics(int(self.units), int(self.clipped), float(self.signal), self.noise)

    def count(self, norms: Tensor, clip: float) -> None:
        self.add(ClipStatistics(norms.numel(), norms.numel() - (norms <= clip).sum()))

    @property
    def clipped_share(self) -> float | None:
        return float(self.clipped) / float(self.units) if self.units else None

    @property
    def signal_to_noise(self) -> float | None:
        return float(self.signal) / self.noise if self.noise else None
