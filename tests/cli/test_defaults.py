"""The command line samples as a model's files ask, in transformers' reading of them."""

import io
import json
import sys

import pytest
import torch
import transformers

import nybble
from nybble.engine.defaults import Defaults
from support.checkpoints import byte_tokenizer, write_json
from support.command_line import ENDLESS, lines, replies_to, run_command, write_chat_model
from support.gguf_models import tokenizer_keys, write_gguf
from support.models import TINY, arrays_of, random_model

SAMPLED = {"temperature": 1.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}
PROCESSORS = {
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
}


@pytest.fixture
def folder(tmp_path):
    return write_chat_model(tmp_path)


@pytest.fixture
def check(capsys, monkeypatch):
    """Both commands must answer as the Python API does with `options`. Gives the notes."""

    def check(source, options, flags="--max-tokens 24"):
        reply = lines(replies_to(nybble.load(source, device="cpu"), ["Hi"], **{"max_tokens": 24, "seed": 3} | options))
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
        for command in (["generate", "Hi"], ["chat"]):
            status, out, err = run_command(
                capsys, *command, "-m", source, "--device", "cpu", "--seed", 3, *flags.split()
            )
            assert (status, out) == (0, reply)
        return [line for line in err.splitlines() if line.startswith("nybble: ")]

    return check


def options_of_transformers(folder):
    """From the logits processors that its `generate` makes."""
    model, options = transformers.AutoModelForCausalLM.from_pretrained(folder), {}
    make = model._get_logits_processor

    def recording(generation_config, **others):
        options["temperature"] = 1.0 if generation_config.do_sample else 0.0
        for processor in (processors := make(generation_config=generation_config, **others)):
            name, attribute = PROCESSORS[type(processor).__name__]
            options[name] = getattr(processor, attribute)
        return processors

    model._get_logits_processor = recording
    model.generate(torch.tensor([[1]]), max_new_tokens=1)
    return options


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("generation_config.json", {"do_sample": True, **SAMPLED}),
        ("generation_config.json", {"do_sample": False, **SAMPLED, "min_p": 0.1}),
        ("generation_config.json", {"do_sample": True, **SAMPLED, "min_p": 0.6}),
        ("generation_config.json", SAMPLED),
        ("generation_config.json", {"do_sample": True}),
        ("generation_config.json", {"do_sample": True, "top_k": 0, "top_p": None, "typical_p": 1.0, "num_beams": 1}),
        ("generation_config.json", {"_from_model_config": True, "transformers_version": "4.42.3", "pad_token_id": 2}),
        ("config.json", {"do_sample": True, **SAMPLED}),
    ],
)
def test_a_file_means_what_it_does_to_transformers(folder, check, file, settings):
    write_json(folder / file, (TINY["llama"] if file == "config.json" else {}) | settings)
    assert check(folder, options_of_transformers(folder)) == []


@pytest.mark.parametrize(
    ("do_sample", "flags", "options"),
    [
        (True, "--temperature 0", {"repetition_penalty": 1.25}),
        (True, "--top-k 0 --top-p 1 --repetition-penalty 1", {"temperature": 1.5}),
        (True, "--top-k 3", SAMPLED | {"top_k": 3}),
        (True, "--min-p 0.6", SAMPLED | {"min_p": 0.6}),
        (
            True,
            "--presence-penalty -9 --frequency-penalty 4",
            SAMPLED | {"presence_penalty": -9, "frequency_penalty": 4},
        ),
        (False, "--temperature 2", SAMPLED | {"temperature": 2}),
    ],
)
def test_flags_override_the_file(folder, check, do_sample, flags, options):
    write_json(folder / "generation_config.json", {"do_sample": do_sample, **SAMPLED, "max_new_tokens": 2})
    assert check(folder, options, f"--max-tokens 24 {flags}") == []


def test_the_length_and_the_stop_strings(folder, check):
    text = replies_to(nybble.load(folder, device="cpu"), ["Hi"], max_tokens=24)[0]
    stop = next(letter for letter in text[2:] if letter.isascii())
    write_json(folder / "generation_config.json", {"max_new_tokens": 7, "max_length": 20})
    assert check(folder, {"max_tokens": 7}, "") == []
    write_json(folder / "generation_config.json", {"stop_strings": [stop]})
    assert check(folder, {"stop": stop}) == []
    assert check(folder, {}, "--max-tokens 24 --stop absent") == []


def test_the_python_api_keeps_its_defaults(folder):
    greedy = nybble.load(folder, device="cpu").generate("Hi", max_tokens=24)
    write_json(folder / "generation_config.json", {"do_sample": True, **SAMPLED})
    assert nybble.load(folder, device="cpu").generate("Hi", max_tokens=24) == greedy


def test_keys_that_cannot_be_applied_are_named(folder, check):
    settings = {
        "typical_p": 0.5,
        "num_beams": 4,
        "forced_eos_token_id": 0,
        "suppress_tokens": [0],
        "a_key_of_the_future": 1.5,
    }
    write_json(folder / "generation_config.json", {"do_sample": True, **SAMPLED, **settings})
    (note,) = check(folder, SAMPLED)
    assert all(f"{key} = {value}" in note for key, value in settings.items())


@pytest.mark.parametrize(("length", "named"), [(4095, {"max_length": 4095}), (4096, {})])
def test_max_length_matters_only_within_the_context(length, named):
    defaults = Defaults({"max_length": length})
    assert defaults.unapplied({}, defaults.settings({}, 256, 0), 4096) == named


def test_a_flag_without_effect_is_named(folder, check):
    (note,) = check(folder, {}, "--max-tokens 24 --top-p 0.5")
    assert "--top-p and --min-p do nothing at temperature 0" in note


@pytest.mark.parametrize(
    "settings", [{"temperature": "0.7"}, {"top_p": 0}, {"top_k": 1.5}, {"do_sample": "false"}, {"max_new_tokens": 0}]
)
def test_a_bad_value_names_the_file_and_the_key(folder, capsys, settings):
    write_json(folder / "generation_config.json", {"do_sample": True} | settings)
    status, out, err = run_command(capsys, "generate", "Hi", "-m", folder, "--device", "cpu")
    assert (status, out) == (1, "")
    assert all(word in err.splitlines()[-1] for word in ("generation_config.json", *settings))


def test_a_file_as_an_editor_saves_it(folder, check):
    text = json.dumps({"do_sample": True, **SAMPLED}, indent=2)
    (folder / "generation_config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert check(folder, SAMPLED) == []


@pytest.mark.parametrize(
    ("stored", "options", "named"),
    [
        ({}, {}, []),
        ({"temp": 1.5, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.25}, SAMPLED, []),
        ({"penalty_repeat": 1.25, "penalty_last_n": 0}, {}, []),
        ({"penalty_repeat": 1.25, "penalty_last_n": 8}, {"repetition_penalty": 1.25}, ["penalty_last_n = 8"]),
        ({"top_k": 20, "mirostat": 2}, {"temperature": 1, "top_k": 20}, ["mirostat = 2"]),
    ],
)
def test_gguf(tmp_path, check, stored, options, named):
    config, tokenizer = TINY["llama"], byte_tokenizer()
    tokenizer.add_tokens(["ab"])  # GGUF cannot hold an empty list of merges
    keys = tokenizer_keys(tokenizer, "gpt-2", size=config["vocab_size"], template=ENDLESS)
    keys |= {"tokenizer.ggml.merges": ["a b"]} | {f"general.sampling.{key}": value for key, value in stored.items()}
    path = write_gguf(tmp_path / "model.gguf", config, arrays_of(random_model(config)), keys=keys)
    assert check(path, options) == [f"nybble: general.sampling.* has {x}, which nybble does not apply" for x in named]
