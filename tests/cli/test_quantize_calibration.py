"""`nybble quantize` with calibration and with a budget of bits."""

import json
import re

import pytest
import torch

import nybble
from cli.test_quantize_experts import CONFIGS as MIXTURES
from cli.test_quantize_results import EMBEDDING, HEAD, assert_nybble_runs, assert_same_weights, open_in_transformers
from nybble.cli import main
from nybble.engine import memory
from nybble.quantization import calibration, comparison, documents, samples
from support.checkpoints import stored_as, write_model
from support.command_line import run_command, write_chat_model
from support.models import random_tokens, relative_error
from support.quantizing import CONFIGS, FORMATS, bf16_arrays, contents, exit_status, quantized, values_of, write_source

CONFIG = CONFIGS["qwen3"]
SHORT = ["--calibration", "self", "--tokens", 200]
TEXTS = ["Où sont passées les clés du phare?", "def f(x):\n    return x + 1\n"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]


def uneven_arrays(config):
    """As in trained models, some of a matrix's inputs are much larger than the rest."""
    arrays, generator = bf16_arrays(config), torch.Generator().manual_seed(0)
    for name, array in arrays.items():
        if name.endswith(("layernorm.weight", "model.norm.weight")):
            sizes = torch.randn(array.shape, generator=generator).exp()
            array.copy_(sizes / sizes.square().mean().sqrt() - config["model_type"].startswith("qwen3_5") * 1.0)
    return arrays


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("calibration") / "source", CONFIG, uneven_arrays(CONFIG))


def divergences(source, *folders):
    original, *others = (nybble.load(folder, device="cpu") for folder in (source, *folders))
    ids = [random_tokens({"vocab_size": 250}, 100, seed) for seed in range(4)]
    return [result.divergence for result in comparison.compare(original, others, ids)]


def formats(folder):
    return {name: x.format for name, x in nybble.open_checkpoint(folder).items() if isinstance(x, nybble.Weight)}


def by_default(capsys, source, output):
    status, _, err = run_command(capsys, "quantize", source, "--format", "int4", "-o", output, "--device", "cpu")
    assert status == 0
    return err


def test_the_default_calibrates_and_gains(source, tmp_path, capsys):
    err = by_default(capsys, source, tmp_path / "out")
    assert "Calibrating on the CPU" in err
    assert "calibrated on 2,5" in err
    after, before = divergences(source, tmp_path / "out", quantized(source, tmp_path / "plain", "int4"))
    assert after < 0.85 * before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "plain"]


@pytest.mark.parametrize("format", FORMATS)
def test_transformers_reads_the_same_model(source, tmp_path, format):
    folder = quantized(source, tmp_path / "out", format, *SHORT)
    assert formats(folder) == formats(quantized(source, tmp_path / "plain", format))
    assert_same_weights(folder, open_in_transformers(folder))
    assert_nybble_runs(folder, CONFIG)


@pytest.mark.parametrize("tokens", [2, 600])
@pytest.mark.parametrize(
    ("name", "form"), [("qwen3_5_moe", "fused"), ("qwen3_moe", "one by one"), ("granitemoe", "older granite")]
)
def test_experts_even_those_that_no_token_reaches(tmp_path, name, form, tokens):
    arrays = {key: x.clone().contiguous() for key, x in stored_as(form, uneven_arrays(MIXTURES[name])).items()}
    source = write_source(tmp_path / "source", MIXTURES[name], arrays)
    folder = quantized(source, tmp_path / "out", "nvfp4", "--calibration", "self", "--tokens", tokens)
    ours, plain = map(nybble.open_checkpoint, (folder, quantized(source, tmp_path / "plain", "nvfp4")))
    assert formats(folder) == formats(tmp_path / "plain")
    for key in ours if tokens == 2 else ():
        assert relative_error(values_of(ours[key]), values_of(plain[key])) < 0.2, key
    after, before = divergences(source, folder, tmp_path / "plain")
    assert after < before * (1.25 if tokens == 2 else 1)


def test_the_seed_decides_the_file(source, tmp_path):
    a, b, c = (contents(quantized(source, tmp_path / str(i), "int4", *SHORT, "--seed", i // 2)) for i in range(3))
    assert a == b != c


def test_a_model_without_a_tokenizer(tmp_path, capsys):
    bare = write_model(tmp_path / "bare", CONFIG, bf16_arrays(CONFIG))
    assert formats(quantized(bare, tmp_path / "out", "int4", *SHORT))
    assert exit_status(bare, tmp_path / "other", "int4", "--calibration", __file__) == 1
    assert "--calibration needs a tokenizer" in capsys.readouterr().err


def test_files_as_they_are_saved(source, tmp_path, capsys):
    records = [{"text": TEXTS[0], "id": 1}, {"messages": CHAT, "text": None}, {"text": ""}, {"text": TEXTS[1]}]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    files = {
        "clean.jsonl": "\n".join(lines),
        "windows.txt": "\ufeff" + "\r\n\r\n".join(lines) + "\r\n",
        "array.json": json.dumps(records, indent=2),
    }
    results = []
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
        results.append(contents(quantized(source, tmp_path / f"{name}-out", "int4", "--calibration", tmp_path / name)))
    assert results[0] == results[1] == results[2]
    count = sum(len(text.encode()) for text in TEXTS) + len("user\nHi\nassistant\nHello.\n") + 4  # and the markers
    assert f"The text has only {count} of the 2,560 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["a", "ab" * 2000], ids=["one token", "two, repeated"])
def test_poor_text_does_little_harm(source, tmp_path, text):
    (tmp_path / "text").write_text(text)
    folder = quantized(source, tmp_path / "out", "int4", "--calibration", tmp_path / "text")
    after, before = divergences(source, folder, quantized(source, tmp_path / "plain", "int4"))
    assert after < 1.3 * before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--calibration", "absent"], "--calibration is 'absent', which cannot be read"),
        (["--calibration", "bad.jsonl"], "whose line 3 is"),
        (["--calibration", "chats.json"], "whose item 1 is"),
        (["--calibration", "wide.txt"], "as UTF-16 does"),
        (["--compare", "number.jsonl"], "whose line 2, message 1's content is 5"),
        (["--calibration", "empty.jsonl"], "whose records are all empty"),
        (["--tokens", 5], "--tokens needs text, but --calibration is none"),
        (["--bits", 5], "--bits needs text, but --calibration is none"),
        ([*SHORT, "--bits", 4], "--bits is 4, but int4 alone takes 4.25"),
        ([*SHORT, "--bits", 9, "--format", "fp8"], "--bits mixes a 4-bit format with int8"),
    ],
)
def test_bad_options(source, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n\n{"prompt": "b"}\n')
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": CHAT}], indent=2))
    (tmp_path / "wide.txt").write_text("Some text", "utf-16-le")
    (tmp_path / "number.jsonl").write_text('{"text": "a"}\n{"messages": [{"role": "user", "content": 5}]}')
    (tmp_path / "empty.jsonl").write_text('{"text": ""}\n')
    assert exit_status(source, "out", "int4", *flags) == 1
    assert message in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize(("value", "message"), [(torch.nan, "up_proj.weight: matrix holds NaN"), (1e30, "overflow")])
def test_broken_weights(tmp_path, capsys, value, message):
    arrays = bf16_arrays(CONFIG)
    arrays["model.layers.1.mlp.up_proj.weight"][3] = value
    assert exit_status(write_source(tmp_path / "source", CONFIG, arrays), tmp_path / "out", "int4", *SHORT) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_model_too_large_to_calibrate_is_still_quantized(source, tmp_path, capsys, monkeypatch):
    plain = contents(quantized(source, tmp_path / "plain", "int4"))
    monkeypatch.setattr("nybble.quantization.job._MOST_PARAMETERS", 1000)
    (tmp_path / "slow.resume-0").mkdir()  # from another model, which must not lift the limit
    assert "--calibration self asks for it" in by_default(capsys, source, tmp_path / "slow")
    assert contents(quantized(source, tmp_path / "asked", "int4", *SHORT)) != plain
    monkeypatch.setattr(memory, "available", lambda: 100_000)
    assert "without calibration, since calibrating takes" in by_default(capsys, source, tmp_path / "large")
    assert contents(tmp_path / "slow") == contents(tmp_path / "large") == plain
    assert exit_status(source, tmp_path / "refused", "int4", *SHORT) == 1
    assert "97.7 KiB is available" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stop", "is_slow", "saved_layers"),
    [(1, False, 0), (6, False, 1), (9, False, 2), (9, True, 1)],
    ids=["in the first layer", "in the second", "in the head", "in the pause after a slow write"],
)
def test_an_interrupted_run_resumes(source, tmp_path, capsys, monkeypatch, stop, is_slow, saved_layers):
    flags, calls, real = [*SHORT, "--bits", 5.5], [], calibration.round_in_place
    monkeypatch.setattr("nybble.quantization.journal._SLOW_SECONDS", 0 if is_slow else float("inf"))
    monkeypatch.setattr("nybble.quantization.journal._PAUSE", 1e12)
    expected = contents(quantized(source, tmp_path / "whole", "int4", *flags))

    def counted(*arguments):
        calls.append(1)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(calibration, "round_in_place", counted)
    assert exit_status(source, tmp_path / "out", "int4", *flags) == 130
    (journal,) = tmp_path.glob("out*")
    assert f"The same command will resume from {journal}" in capsys.readouterr().err
    monkeypatch.setattr(samples, "written", None)
    assert contents(quantized(source, tmp_path / "out", "int4", *flags)) == expected
    assert len(calls) - stop == 9 - 4 * saved_layers  # four for each layer that is left, and the head
    assert not journal.exists()


def test_other_weights_do_not_resume(tmp_path, monkeypatch):
    arrays = bf16_arrays(CONFIG)
    source = write_source(tmp_path / "source", CONFIG, arrays)
    with monkeypatch.context() as patch:
        patch.setattr("nybble.checkpoint.writer.Writer.finish", lambda *_: (tmp_path / "absent").read_text())
        assert exit_status(source, tmp_path / "out", "int4", *SHORT) == 1
    assert len(list(tmp_path.glob("out.resume-*"))) == 1
    arrays["model.layers.0.mlp.up_proj.weight"].neg_()
    write_source(source, CONFIG, arrays)
    a, b = (contents(quantized(source, tmp_path / name, "int4", *SHORT)) for name in ("out", "fresh"))
    assert a == b


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_a_budget_goes_where_it_is_needed(tmp_path, format):
    arrays = bf16_arrays(CONFIG)
    for name in arrays:  # all branches but one add next to nothing
        if name.endswith(("o_proj.weight", "0.mlp.down_proj.weight")):
            arrays[name] *= 0.01
    source = write_source(tmp_path / "source", CONFIG, arrays)
    folder = quantized(source, tmp_path / "out", format, *SHORT, "--bits", 5.6, "--keep", "head")
    weights = {name: x for name, x in nybble.open_checkpoint(folder).items() if isinstance(x, nybble.Weight)}
    assert {f"model.layers.1.mlp.{part}_proj.weight" for part in ("gate", "up", "down")} <= {
        name for name, weight in weights.items() if weight.format == "int8"
    }
    stored = nybble.checkpoint.Checkpoint(folder).tensors()
    size = sum(x.nbytes for name, x in stored.items() if name.endswith(("weight_packed", "weight_scale")))
    assert 5.2 < 8 * size / sum(arrays[name].numel() for name in weights) <= 5.6
    assert_same_weights(folder, open_in_transformers(folder))
    assert_nybble_runs(folder, CONFIG)


@pytest.mark.parametrize(("bits", "format"), [(4.5, "nvfp4"), (9, "int8")])
def test_a_budget_stores_a_tied_embedding_once(tmp_path, capsys, bits, format):
    config = CONFIG | {"tie_word_embeddings": True}
    folder = quantized(write_source(tmp_path / "source", config), tmp_path / "out", "nvfp4", *SHORT, "--bits", bits)
    assert "transformers cannot unpack this tied embedding" in capsys.readouterr().err
    assert formats(folder)[EMBEDDING] == format
    assert HEAD not in nybble.open_checkpoint(folder)
    assert_nybble_runs(folder, config)
    with pytest.raises(ValueError, match="open this tied embedding with nybble"):
        open_in_transformers(folder)


def test_a_budget_for_experts(tmp_path):
    source = write_source(tmp_path / "source", MIXTURES["qwen3_moe"])
    folders = [quantized(source, tmp_path / str(bits), "int4", *SHORT, "--bits", bits) for bits in (4.5, 7.5)]
    assert {format for name, format in formats(folders[1]).items() if ".experts." in name} == {"int4", "int8"}
    narrow, wide = divergences(source, *folders)
    assert wide < narrow / 2
    with pytest.raises(ValueError, match="open these experts with nybble"):
        open_in_transformers(folders[1])


@pytest.mark.parametrize("line", ['{"text": "One",}', '{"prompt": "One"}'])
def test_broken_records_are_prose_only_in_a_file_of_text(tmp_path, line):
    for name in ("a.txt", "a.ndjson", "stdin"):
        (tmp_path / name).write_text(text := f'{line}\n{{"text": "Two"}}\n')
    assert documents.read("--text", tmp_path / "a.txt") == [text]
    for name in ("a.ndjson", "stdin"):
        with pytest.raises(ValueError, match="whose line 1 is"):
            documents.read("--text", tmp_path / name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('\n {\n "prompt": "One"}', "line 2 is {'prompt'"),
        ('[{"instruction": "One"}]', "item 1 is {'instruction'"),
        ('[\n{"text": "One"},\n{"text": "Tw', "line 3 is not valid JSON"),
        ('{"text": "One"}\n\n{"text":\n"Two"}\n5', "line 5 is 5"),
        ('{"text": ' + "[" * 100_000, "line 1 is nested too deeply"),
    ],
    ids=range(5),
)
def test_the_place_of_a_broken_record_in_a_pipe(tmp_path, text, cause):
    (tmp_path / "stdin").write_text(text)
    with pytest.raises(ValueError, match=f"whose {cause}"):
        documents.read("--text", tmp_path / "stdin")


def test_the_place_of_a_chat_that_the_template_refuses(tmp_path, capsys):
    template = "{{ raise_exception('No system') if messages[0].role == 'system' else messages[0].content }}"
    folder = write_chat_model(tmp_path / "model", template=template)
    records = [{"messages": [{"role": role, "content": "Hi"}]} for role in ("user", "system", "user")]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    status, _, err = run_command(capsys, "compare", folder, folder, "--text", path, "--device", "cpu")
    assert status == 1
    assert re.search("chats.jsonl', whose line 2 does not suit the model: .*No system", err)


@pytest.mark.parametrize("name", ["stdin", "a.json", "a.txt"])
def test_records_on_several_lines_and_a_record_without_messages(tmp_path, name):
    (tmp_path / name).write_text("\n".join(json.dumps(x, indent=2) for x in ({"messages": CHAT}, {"text": "abc"})))
    assert documents.read("--text", tmp_path / name) == [CHAT, "abc"]
    (tmp_path / "text").write_text('{"messages": [], "text": "abc"}')
    assert documents.read("--text", tmp_path / "text") == ["abc"]


def test_a_short_text_needs_little_memory_whatever_the_limit(source, tmp_path):
    (tmp_path / "text").write_text(TEXTS[0])
    quantized(source, tmp_path / "out", "int4", "--calibration", tmp_path / "text", "--tokens", 1 << 22)


def test_a_run_in_progress_is_left_alone_and_a_damaged_journal_is_redone(source, tmp_path, capsys, monkeypatch):
    expected, output = contents(quantized(source, tmp_path / "whole", "int4", *SHORT)), tmp_path / "out"

    def intrude(*_):
        assert exit_status(source, output, "int4", *SHORT) == 1
        assert "another run of the same command" in capsys.readouterr().err
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("nybble.quantization.journal.Journal.results", intrude)
        assert exit_status(source, output, "int4", *SHORT) == 130
    with monkeypatch.context() as patch:  # it must not give up the calibration for want of memory
        patch.setattr(memory, "available", lambda: 100_000)
        with pytest.raises(SystemExit, match="1"):
            main(["quantize", str(source), "--format", "int4", "-o", str(output)])
    (step,) = tmp_path.glob("out.resume-*/step-1.safetensors")
    step.unlink()
    assert contents(quantized(source, output, "int4", *SHORT)) == expected
    assert not list(tmp_path.glob("out.*"))
