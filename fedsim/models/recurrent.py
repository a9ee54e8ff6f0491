"""A small LSTM, for sequences of token ids or of vectors."""

from collections.abc import Sequence

from torch import Tensor, nn

from fedsim.errors import InputError
from fedsim.models.dense import require_count, require_room, require_tensor

_EMBEDDING = 32


def lstm(
    input_shape: Sequence[int],
    num_outputs: int,
    width: int = 128,
    vocabulary: int | None = None,
    per_token: bool = False,
) -> nn.Module:
    """One layer that reads from left to right, so that no score depends on a later token.

    Args:
        input_shape: (length,) for token ids, or (length, features) for vectors.
        num_outputs: The number of classes or numbers to predict.
        width: The size of the hidden state.
        vocabulary: How many token ids there are. Without it, the inputs are floats.
        per_token: Predict at every step, and not only after the last.
    """
    require_tensor("lstm", input_shape)
    if len(input_shape) not in (1, 1 if vocabulary is not None else 2) or not all(input_shape):
        raise InputError(
            "model.name 'lstm' takes token ids of shape (length,) with model.vocabulary, or floats "
            f"of shape (length, features) without it. The inputs have shape {tuple(input_shape)}."
        )
    if type(per_token) is not bool:
        raise InputError(f"model.per_token is {per_token!r}. Give true or false.")
    require_count("width", width)
    require_room("model.width", (4 * width, width, num_outputs))
    if vocabulary is not None:
        require_count("vocabulary", vocabulary)
        require_room("model.vocabulary", (vocabulary, _EMBEDDING))
    return LSTM(vocabulary, (*input_shape, 1)[1], width, num_outputs, per_token)


class LSTM(nn.Module):
    def __init__(
        self, vocabulary: int | None, features: int, width: int, outputs: int, per_token: bool
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, _EMBEDDING) if vocabulary else None
        self.lstm = nn.LSTM(_EMBEDDING if vocabulary else features, width, batch_first=True)
        self.head = nn.Linear(width, outputs)
        self.per_token = per_token

    def forward(self, x: Tensor) -> Tensor:
        if self.embedding is not None:
            x = self.embedding(x)
        elif not x.is_floating_point():
            raise InputError("model.vocabulary: the inputs are token ids. Give their number.")
        states, _ = self.lstm(x if x.ndim == 3 else x[..., None])
        return self.head(states if self.per_token else states[:, -1])
