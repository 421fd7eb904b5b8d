"""Whatever a folder's settings are, its prompts and its text are those of transformers."""

from random import Random

import pytest
import transformers
from tokenizers import processors

from nybble.checkpoint import Checkpoint
from nybble.text import Text
from nybble.text.detokenizer import Detokenizer
from support.checkpoints import write_json, write_tokenizer
from support.tokenizer_folders import (
    KINDS,
    SPECIAL,
    UNFLAGGED,
    random_text,
    tokenizer_of,
    with_markers,
    write_random_folder,
)

FOLDERS = 50
MARKERS = [*SPECIAL, *UNFLAGGED, "<pad>", "<image>", "<extra>", "<late>", "<sep>", "<old>", "<|endoftext|>", "▁<EOT>"]


def random_chat(random):
    """Only the assistant writes markers: those of its reasoning."""
    call = {"function": {"name": "f", "arguments": {random_text(random): random_text(random)}}}
    turns = [
        {"role": "system", "content": random_text(random)},
        {"role": "user", "content": random_text(random)},
        {"role": "assistant", "content": f"<think>{random_text(random)}</think>{random_text(random)}"},
        {"role": "assistant", "content": "", "reasoning_content": random_text(random), "tool_calls": [call]},
        {"role": "tool", "content": random_text(random)},
    ]
    options = {
        "tools": random.choice([None, [], [{"name": "f", "description": random_text(random)}]]),
        "documents": random.choice([None, [{"title": random_text(random), "text": random_text(random)}]]),
        "trims": random.random() < 0.5,
    }
    return random.sample(turns, random.randint(1, 4)), options


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_text_are_those_of_transformers(tmp_path, kind):
    for seed in range(FOLDERS):
        random = Random(f"{kind} {seed}")
        folder = write_random_folder(tmp_path / str(seed), kind, random)
        text, oracle = Text.find(Checkpoint(folder)), transformers.AutoTokenizer.from_pretrained(folder)

        for markers in ([""], random.sample(MARKERS, 2), MARKERS):
            prompt = random.choice(["", " "]) + "x" + "".join(random_text(random) + marker for marker in markers)
            ids = oracle.encode(prompt)
            assert text.encode(prompt) == ids, (folder, prompt)
            assert text.decode(ids) == oracle.decode(ids), (folder, prompt)
            start = oracle.encode("x")
            stream = Detokenizer(text, start)
            assert oracle.decode(start) + "".join(map(stream.push, ids)) == oracle.decode(start + ids), (folder, prompt)

        for _ in range(4):
            chat, options = random_chat(random)
            options |= random.choice([{}, {}, {"add_generation_prompt": False}, {"continue_final_message": True}])
            opens = {"add_generation_prompt": "continue_final_message" not in options}
            expected = oracle.apply_chat_template(chat, return_dict=False, **opens | options)
            assert text.encode_chat(chat, options) == expected, (folder, chat, options)


@pytest.mark.parametrize(("legacy", "after"), [(False, "x"), (True, "▁x")])
def test_llama_2_puts_a_space_after_a_special_token_only_if_legacy(tmp_path, legacy, after):
    tokenizer = with_markers(tokenizer_of("byte fallback"))
    text = Text.find(Checkpoint(write_tokenizer(tmp_path, tokenizer, tokenizer_class="LlamaTokenizer", legacy=legacy)))
    assert "".join(map(tokenizer.id_to_token, text.encode("</s>x"))) == f"</s>{after}"


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"])
def test_qwen3_5_splits_in_its_own_way_though_its_folders_declare_qwen2(tmp_path, model_type):
    write_tokenizer(tmp_path, tokenizer_of("byte-level"), tokenizer_class="Qwen2Tokenizer")
    write_json(tmp_path / "config.json", {"model_type": model_type})
    own, declared = (
        kind.from_pretrained(tmp_path).encode("नमस्ते")
        for kind in (transformers.Qwen3_5Tokenizer, transformers.Qwen2Tokenizer)
    )
    assert Text.find(Checkpoint(tmp_path)).encode("नमस्ते") == own != declared


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas(tmp_path):
    tokenizer = with_markers(tokenizer_of("byte-level"))
    text = Text.find(Checkpoint(write_tokenizer(tmp_path, tokenizer, tokenizer_class="LlamaTokenizerFast")))
    assert text.encode("Hello the 日本語") == tokenizer.encode("Hello the 日本語").ids


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_that_starts_with_bos_gets_no_second(tmp_path, kind):
    tokenizer = with_markers(tokenizer_of(kind))
    bos = tokenizer.token_to_id("<s>")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    text = Text.find(Checkpoint(write_tokenizer(tmp_path, tokenizer)))
    for prompt in ("<s>Hi", "<s>", "<s><s>Hi"):
        assert text.encode(prompt) == tokenizer.encode(prompt, add_special_tokens=False).ids
    assert text.encode("Hi<s>").count(bos) == 2
