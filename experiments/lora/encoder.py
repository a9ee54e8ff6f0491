"""A pretrained text encoder with LoRA adapters and a new head. Only those two train."""

from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import AutoModel

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"  # a name on the Hugging Face Hub, or a folder


class Classifier(nn.Module):
    def __init__(self, num_outputs: int, rank: int = 4) -> None:
        super().__init__()
        encoder = AutoModel.from_pretrained(PRETRAINED)
        adapters = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["query", "value"])
        self.encoder = inject_adapter_in_model(adapters, encoder)  # which freezes the rest
        self.head = nn.Linear(encoder.config.hidden_size, num_outputs)

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        mask = x["attention_mask"]  # [B, T]
        # Given that mask, transformers branches on its values, which rules out batching clients
        # and clipping examples in one pass. A bias for the attention scores it takes as it is.
        bias = -1e9 * (1 - mask[:, None, None, :])
        hidden = self.encoder(input_ids=x["input_ids"], attention_mask=bias).last_hidden_state
        return self.head((hidden * mask.unsqueeze(2)).sum(dim=1) / mask.sum(dim=1, keepdim=True))
