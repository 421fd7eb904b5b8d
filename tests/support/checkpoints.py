"""Checkpoint folders, written by the ecosystem's own libraries."""

import json
import re

from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END_OF_TEXT, IM_START, IM_END = 256, 257, 258
_OLDER_GRANITE = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2), encoding="utf-8")


def write_model(folder, config, arrays, shards=None):
    """One model.safetensors, or an index with that many shards, named as Qwen3.5 names them."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    if shards is None:
        save_file(arrays, folder / "model.safetensors")
        return folder
    files = [f"model.safetensors-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    placed = {name: files[i % shards] for i, name in enumerate(arrays)}
    for file in files:
        save_file({name: array for name, array in arrays.items() if placed[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"weight_map": placed})
    return folder


def stored_as(form, arrays):
    """Views of transformers' parameters, with experts "fused", "apart", "one by one" or as in "older granite"."""
    stored = {}
    for name, array in arrays.items():
        stack = re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name)
        if form == "older granite":
            stored[re.sub("|".join(_OLDER_GRANITE), lambda match: _OLDER_GRANITE[match[0]], name)] = array
        elif form == "fused" or not stack:
            stored[name] = array
        else:
            parts = stack[2].split("_")
            for part, rows in zip(parts, array.chunk(len(parts), dim=1), strict=True):
                each = {f"{stack[1]}.{i}.{part}_proj.weight": matrix for i, matrix in enumerate(rows)}
                stored |= {"apart": {f"{stack[1]}.{part}_proj": rows}, "one by one": each}[form]
    return stored


def byte_tokenizer():
    """One token per byte, then ChatML's three: every character beyond ASCII spans several tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return tokenizer


def write_tokenizer(folder, tokenizer=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **settings})
    return folder
