"""Moving values between the host's arrays and tensors."""

import numpy as np
import torch
from torch import Tensor


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """On `device`. The host does not wait for a CUDA one."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def raw_bytes(tensor: Tensor) -> memoryview:
    """For a digest. As bytes, since numpy lacks some of torch's types."""
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
