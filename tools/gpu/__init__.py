"""Checking fedsim on a GPU host that has torch, but no network and no pip.

`python -m tools.gpu.gather`    beforehand, on a machine with a network
`python -m tools.gpu.check`     on the host
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
KIT = ROOT / "gpu-kit"
