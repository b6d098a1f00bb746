"""A small model with random weights, and its answers by a plain fp32 pass that shares no code with the engines."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from pgg_local.engines.answers import Floats
from pgg_local.engines.messages import Prompt

_START, _END = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SHAPES = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
# The heads have a size that every attention kernel takes, and split over up to 8 GPUs.
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 16_384}
# Weights so large that the answers follow the whole prompt, and so small that 16-bit rounding moves them little.
_SPREAD = 0.1
# The first of the two, so that the second one's keys and values are steered too.
_STEERED_BLOCK = 0
_DIRECTION = torch.randn(_SHAPES["hidden_size"], generator=torch.Generator().manual_seed(0))


def write_random_model(folder: Path, texts: Sequence[str]) -> None:
    """Write a Llama in bf16, as real models are stored, with a tokenizer that is trained on `texts`."""
    backend = Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_SHAPES["vocab_size"], special_tokens=[_START, _END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)
    tokens = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(**_SHAPES, **_HEADS, **tokens, initializer_range=_SPREAD)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


def write_random_vector(path: Path) -> int:
    """Write a steering vector for that model, and return the block that it is for."""
    safetensors.torch.save_file({f"direction.{_STEERED_BLOCK}": _DIRECTION}, path)
    return _STEERED_BLOCK


def plain_distributions(folder: Path, prompts: Sequence[Prompt], steered: bool = False) -> Floats:
    """For each prompt, that model's distribution over the answers 0 to 10. It uses the CPU."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if steered:
        model.model.layers[_STEERED_BLOCK].register_forward_hook(lambda _, __, output: output + _DIRECTION)
    digits, after_one = (tokenizer.convert_tokens_to_ids(list(tokens)) for tokens in ("0123456789", "}0"))
    rows = []
    for messages, opening, *_ in prompts:
        chat = [message._asdict() for message in messages]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) + f"{opening}1"
        with torch.no_grad():
            first, second = model(torch.tensor([tokenizer.encode(text)]), logits_to_keep=2).logits[0].double()
        zero, one, *others = first[digits].softmax(0).tolist()
        stops, goes_on = second[after_one].softmax(0).tolist()
        rows.append([zero, one * stops, *others, one * goes_on])
    return np.array(rows)
