import io
import json
import sys

import pytest
import torch

import nybble
from nybble.checkpoint import Checkpoint
from support.checkpoints import CHATML, END_OF_TEXT, IM_END, write_json, write_model, write_tokenizer
from support.errors import refused
from support.models import TINY, arrays_of, oracle_logits, random_model, random_tokens, relative_error

CONFIG = TINY["qwen3_5-ratio1"]
TOKENS = random_tokens(CONFIG, 12)
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def oracle():
    return random_model(CONFIG)


@pytest.fixture
def folder(tmp_path, oracle):
    return write_tokenizer(write_model(tmp_path / "mes modèles" / "模型 1", CONFIG, arrays_of(oracle)))


def error_of(source, oracle):
    logits = nybble.load(source, device="cpu").context().prefill(TOKENS, all_logits=True)
    return relative_error(logits, oracle_logits(oracle, TOKENS))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_what_transformers_saves(tmp_path, oracle, dtype):
    random_model(CONFIG).to(dtype).save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert error_of(tmp_path, oracle) < 1e-3


@pytest.mark.parametrize("name", ["qwen3_5-ratio1", "qwen3_5-ratio2"])
@pytest.mark.parametrize("others", [[], ["mtp.norm.weight", "mtp.fc.weight", "model.visual.merger.norm.bias"]])
def test_the_layout_of_released_qwen3_5(tmp_path, name, others):
    oracle, text = random_model(TINY[name]), dict(TINY[name])
    config = {"model_type": "qwen3_5", "tie_word_embeddings": text.pop("tie_word_embeddings"), "text_config": text}
    arrays = {name: torch.ones(3) for name in others}
    for tensor, array in arrays_of(oracle).items():
        wide = tensor.endswith(("A_log", "linear_attn.norm.weight"))
        arrays[tensor.replace("model.", "model.language_model.")] = array if wide else array.bfloat16()
    assert error_of(write_model(tmp_path, config, arrays, shards=1), oracle) < 1e-3


def test_a_stored_head_that_differs_from_the_embedding_is_used(tmp_path):
    oracle = random_model(CONFIG | {"tie_word_embeddings": False})
    assert error_of(write_model(tmp_path, CONFIG, arrays_of(oracle)), oracle) < 1e-3
    model = nybble.Model.from_arrays(CONFIG, oracle.state_dict(), device="cpu")
    assert relative_error(model.context().prefill(TOKENS, all_logits=True), oracle_logits(oracle, TOKENS)) < 1e-3


@pytest.mark.parametrize("form", [lambda x: x, torch.clone, lambda x: nybble.quantize(x, "int8")])
def test_a_head_that_equals_the_embedding_stays_tied(oracle, form):
    arrays = oracle.state_dict()
    arrays |= {name: form(arrays[name]) for name in ("lm_head.weight", "model.embed_tokens.weight")}
    architecture = nybble.Model.from_arrays(CONFIG, arrays, device="cpu")._architecture
    assert architecture.head == architecture.embedding


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(folder, oracle, encoding):
    (folder / "chat_template.jinja").write_text(CHATML)
    chat = [{"role": "user", "content": "Hi"}]
    expected = nybble.load(folder, device="cpu").tokenize(chat)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert error_of(str(folder), oracle) < 1e-3
    assert nybble.load(folder, device="cpu").tokenize(chat) == expected


@pytest.mark.parametrize(
    ("file", "entry", "expected"),
    [
        ("config.json", {}, set()),
        ("config.json", {"eos_token_id": [5, 6, 10**6, -1]}, {5, 6}),
        ("config.json", {"eos_token_id": 5, "text_config": CONFIG | {"eos_token_id": 7}}, {5, 7}),
        ("generation_config.json", {"eos_token_id": 0}, {0}),
        ("tokenizer_config.json", {"eos_token": "<|im_end|>"}, {IM_END}),
        ("special_tokens_map.json", {"eos_token": {"content": "<|endoftext|>"}}, {END_OF_TEXT}),
        ("tokenizer_config.json", {"eos_token": "<|endoftext|>", "chat_template": CHATML}, {END_OF_TEXT, IM_END}),
    ],
)
def test_every_source_of_stop_tokens(folder, file, entry, expected):
    path = folder / file
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | entry)
    assert nybble.load(folder, device="cpu")._stop_tokens == expected


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b'{"model_type": ', "config.json is not valid JSON.*line 1"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", b'{"name": "\xe9"}', "not UTF-8"),
        ("model.safetensors", None, "neither model.safetensors nor"),
        ("tokenizer.json", b"{}", "tokenizer .* cannot be read"),
        ("tokenizer_config.json", b'{"chat_template": 3}', "chat_template is 3"),
    ],
)
def test_bad_files(folder, file, contents, message):
    (folder / file).unlink()
    if contents is not None:
        (folder / file).write_bytes(contents)
    with refused(message):
        nybble.load(folder, device="cpu")


def test_bad_sources(folder):
    for source, kind, message in [
        (folder / "missing", ValueError, "no such folder"),
        ("", ValueError, "no such folder"),
        (folder / "config.json", ValueError, "must be a folder"),
        (None, TypeError, "source is None"),
    ]:
        with refused(message, kind):
            nybble.load(source, device="cpu")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"device": "gpu"}, ValueError, "device is 'gpu'"),
        ({"device": "cuda:-1"}, ValueError, "device is"),
        ({"device": 0}, TypeError, "device is 0"),
        ({"blocks": 4}, ValueError, "blocks is 4.*CPU"),
        ({"blocks": 0}, ValueError, "blocks is 0"),
        ({"quantize": "Q4_K"}, ValueError, "quantize is 'Q4_K', but must be nvfp4, "),
        ({"quantize": True}, ValueError, "quantize is True"),
        ({"quantize": "fp8", "keep": "mlp"}, ValueError, "keep is 'mlp', but must be body or head"),
        ({"keep": "head"}, ValueError, "keep is 'head'.*give a format"),
    ],
)
def test_bad_options(folder, options, kind, message):
    with refused(message, kind):
        nybble.load(folder, **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({NORM: None}, ValueError, "model.norm.weight is missing"),
        ({NORM: torch.ones(81)}, ValueError, r"model.norm.weight has shape \[81\].*\[80\]"),
        ({NORM: torch.ones(80, dtype=torch.int8)}, TypeError, "model.norm.weight has dtype int8"),
        ({NORM: [1.0] * 80}, TypeError, "model.norm.weight is a list"),
        ({"model.layers.3.self_attn.q_proj.bias": torch.ones(192)}, ValueError, "q_proj.bias"),
        ({"model.layers.4.input_layernorm.weight": torch.ones(80)}, ValueError, "layers.4.* no place for it"),
        ({"model.embed_tokens.lora_embedding_A": torch.ones(2)}, ValueError, "lora_embedding_A.* no place for it"),
        ({"lm_head.bias": torch.ones(2)}, ValueError, "lm_head.bias"),
    ],
)
def test_bad_tensors(oracle, change, kind, message):
    arrays = {name: array for name, array in (arrays_of(oracle) | change).items() if array is not None}
    with refused(message, kind):
        nybble.Model.from_arrays(CONFIG, arrays, device="cpu")


def test_from_arrays_with_a_tokenizer(folder, oracle):
    model = nybble.Model.from_arrays(oracle.config.to_dict(), oracle.state_dict(), device="cpu", tokenizer=folder)
    assert (model.device, model.blocks, model.max_blocks) == ("cpu", None, None)
    assert model.generate("Hi", max_tokens=5) == nybble.load(folder, device="cpu").generate("Hi", max_tokens=5)
    with refused("has no tokenizer.json"):
        nybble.Model.from_arrays(CONFIG, oracle.state_dict(), device="cpu", tokenizer=folder.parent)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_drawn_only_on_a_terminal(folder, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    nybble.load(folder, device="cpu")
    assert ("Loading" in screen.getvalue()) == terminal


def test_a_single_file_outranks_the_shards_of_an_earlier_save(tmp_path, oracle):
    write_model(tmp_path, CONFIG, {name: -array for name, array in arrays_of(oracle).items()}, shards=2)
    assert error_of(write_model(tmp_path, CONFIG, arrays_of(oracle)), oracle) < 1e-3


def test_the_config_may_name_the_weights(folder, oracle):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    stale = {name: -array for name, array in arrays_of(oracle).items()}
    assert error_of(write_model(folder, CONFIG | {"transformers_weights": "tuned.safetensors"}, stale), oracle) < 1e-3
    write_json(folder / "config.json", CONFIG | {"transformers_weights": "../tuned.safetensors"})
    with refused("transformers_weights is '../tuned"):
        nybble.load(folder, device="cpu")


def test_the_tensors_of_an_adapter_alone_open(folder):
    write_json(folder / "adapter_config.json", {"peft_type": "LORA"})
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    assert "model.norm.weight" in nybble.open_checkpoint(folder)


def test_an_adapter_is_refused_with_or_without_its_base(folder):
    write_json(folder / "adapter_config.json", {"peft_type": "LORA"})
    with refused("has an adapter_config.json.*merge"):
        Checkpoint(folder).tensors()
    with refused("has an adapter_config.json.*merge"):
        nybble.open_checkpoint(folder)
    (folder / "config.json").unlink()
    with refused("has an adapter_config.json.*merge"):
        nybble.load(folder, device="cpu")


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "generation_config.json", "adapter_config.json", "quantize_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    ],
)
def test_a_file_that_is_there_but_cannot_be_read(folder, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../blobs/gone")
    with refused(f"{name} is a link to ../blobs/gone, which does not exist"):
        nybble.load(folder, device="cpu")
    (folder / name).unlink()
    (folder / name).mkdir()
    with refused(name):
        nybble.load(folder, device="cpu")


def test_a_folder_of_templates_that_is_a_dangling_link(folder):
    (folder / "additional_chat_templates").symlink_to("gone")
    with refused("additional_chat_templates is a link to gone"):
        nybble.load(folder, device="cpu")


def test_a_repeated_prefix(tmp_path):
    config = CONFIG | {"tie_word_embeddings": False}
    oracle = random_model(config)
    arrays = {name.replace("model.", "model." + 3 * "language_model."): x for name, x in arrays_of(oracle).items()}
    assert error_of(write_model(tmp_path, config, arrays), oracle) < 1e-3
