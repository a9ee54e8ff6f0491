"""A TorchScript module as an ordinary one. Its own copies have parameters that cannot train."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class Scripted(nn.Module):
    """Holds the script's tensors under the same names, and lends them to it for each call."""

    def __init__(self, script: torch.jit.ScriptModule) -> None:
        super().__init__()
        with torch.no_grad():
            self._script = _Shared(copy.deepcopy(script))
        made: dict[int, Tensor] = {}
        self._names = []
        for is_buffer, named in enumerate((script.named_parameters, script.named_buffers)):
            for name, tensor in named(remove_duplicate=False):
                own = tensor.detach().clone()
                own = own if is_buffer else nn.Parameter(own, tensor.requires_grad)
                holder, key = self._place(name)
                register: Any = holder.register_buffer if is_buffer else holder.register_parameter
                register(key, made.setdefault(id(tensor), own))
                self._names.append(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        script = self._script.module.train(self.training)
        lent = []
        for name in self._names:
            *path, key = name.split(".")
            module: Any = script
            for step in path:
                module = getattr(module, step)
            lent.append((module._c, key, module._c.getattr(key), self._place(name)[0]))
            module._c.setattr(key, getattr(lent[-1][-1], key))
        try:
            with torch.jit.optimized_execution(False):  # its fused kernels do not run under vmap
                return script(*args, **kwargs)
        finally:
            for module, key, original, holder in lent:
                if key in holder._buffers:  # the script may have assigned to it
                    holder._buffers[key] = module.getattr(key)
                module.setattr(key, original)

    def _place(self, name: str) -> tuple[nn.Module, str]:
        *path, key = name.split(".")
        holder: nn.Module = self
        for step in path:
            if step not in holder._modules:
                holder.add_module(step, nn.Module())
            holder = holder.get_submodule(step)
        return holder, key


class _Shared:
    def __init__(self, module: torch.jit.ScriptModule) -> None:
        self.module = module

    def __deepcopy__(self, memo: object) -> "_Shared":
        return self


def without_scripts(model: nn.Module) -> nn.Module:
    """`model`, or a shallow copy in which each script that trains is `Scripted`."""
    if isinstance(model, torch.jit.ScriptModule):
        return Scripted(model) if any(p.requires_grad for p in model.parameters()) else model
    children = {n: m if m is None else without_scripts(m) for n, m in model._modules.items()}
    if all(children[name] is child for name, child in model._modules.items()):
        return model
    model = copy.copy(model)
    model._modules = children
    return model
