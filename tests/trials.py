"""Before a run, fedsim tries its model. For a plain stack of layers, once is enough for all tests.

Only a trial that passed is remembered. Any other layer or loss, a hook or an odd row is tried anew.
"""

from dataclasses import replace

import torch
from torch import nn

from fedsim.clients import frozen_features, selection
from fedsim.data.examples import Resident
from fedsim.privacy import restrictions

PLAIN = {
    *(nn.Sequential, nn.Linear, nn.Conv2d, nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm),
    *(nn.ReLU, nn.Tanh, nn.MaxPool2d, nn.Flatten, nn.Unflatten, nn.Dropout, nn.CrossEntropyLoss),
}
_may_pad, _private, _unsplit = {}, set(), set()


def _is_plain(module):
    if type(module) not in PLAIN or "forward" in vars(module):
        return False
    return not any(value for name, value in vars(module).items() if name.endswith("_hooks"))


def _model_key(model, x):
    if not (all(map(_is_plain, model.modules())) and torch.is_tensor(x) and x.abs().max() < 1e3):
        return None
    parameters = [(n, p.dtype, p.requires_grad) for n, p in model.named_parameters()]
    return repr((model, parameters, x.shape, x.dtype, x.device))


def _key(model, criterion, data):
    if not (_is_plain(criterion) and criterion.weight is None and type(data.examples) is Resident):
        return None
    rows = selection._few_rows(data, torch.float32).examples
    key = _model_key(model, rows.x)
    return key and (key, criterion.reduction, bool(rows.y.min() < 0), int(rows.y.max()))


def remember_trials(patch):
    verified, refuse_model = selection.verified, restrictions.refuse_model
    split_model = frozen_features.split_model

    def verified_once(engine):
        if (key := _key(engine.model, engine.criterion, engine.data)) is None:
            return verified(engine)
        if key not in _may_pad:
            _may_pad[key] = verified(engine).may_pad
        return replace(engine, may_pad=_may_pad[key])

    def refuse_once(experiment, model, criterion, data):
        key = _key(model, criterion, data), restrictions.plan_type(experiment)
        if key[0] is None or key not in _private:
            refuse_model(experiment, model, criterion, data)
            _private.add(key)

    def split_once(model, x, may_read_buffers):
        key = _model_key(model, x), may_read_buffers
        if key[0] and key in _unsplit:
            return None
        if (split := split_model(model, x, may_read_buffers)) is None:
            _unsplit.add(key)
        return split

    patch.setattr(frozen_features, "split_model", split_once)
    patch.setattr(selection, "verified", verified_once)
    patch.setattr(restrictions, "refuse_model", refuse_once)
