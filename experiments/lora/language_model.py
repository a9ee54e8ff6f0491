"""A pretrained language model with LoRA adapters, and source files of libraries as its clients.

Each client holds the first lines of three of a file's docstrings. Nothing but the model is
downloaded, so the text differs a little with the libraries' versions.
"""

from docstrings import LIBRARIES, first_lines, source_files
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

PRETRAINED = "distilbert/distilgpt2"  # a name on the Hugging Face Hub, or a folder
CLIENTS, TEST_FILES, LINES_EACH = 1000, 80, 3

Texts = list[dict[str, list[int]]]


def make(rank: int = 2) -> PeftModel:
    base = AutoModelForCausalLM.from_pretrained(PRETRAINED)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=4 * rank, fan_in_fan_out=True)
    return get_peft_model(base, adapters)


def load() -> tuple[list[Texts], Texts]:
    """The clients' texts, and a test set from other files. fedsim pads and shifts them."""
    tokenize = AutoTokenizer.from_pretrained(PRETRAINED)
    files, seen = [], set()
    for file in source_files(*LIBRARIES, "numpy", "torch"):
        lines = [line for line in dict.fromkeys(first_lines(file)) if line not in seen]
        if len(lines) >= LINES_EACH:
            seen.update(lines[:LINES_EACH])
            texts = (tokenize(line, max_length=32, truncation=True) for line in lines[:LINES_EACH])
            files.append([{**text, "labels": text["input_ids"]} for text in texts])
        if len(files) == TEST_FILES + CLIENTS:
            break
    return files[TEST_FILES:], [text for texts in files[:TEST_FILES] for text in texts]
