"""The comparison of two models, against transformers' logits and torch's divergence."""

import json
import re

import numpy as np
import pytest
import torch
from tokenizers import processors

import nybble
from nybble.quantization import comparison
from support.checkpoints import END_OF_TEXT, byte_tokenizer, write_tokenizer
from support.command_line import run_command
from support.gguf_models import write_gguf
from support.models import arrays_of, oracle_logits, random_model
from support.quantizing import CONFIGS, quantized, write_source

TEXT = "Où sont passées les vingt-trois clés du phare? " * 4


def expected_figures(original, other, windows, skipped=0):
    """`skipped` tokens open each window but the first."""
    p, q = (
        torch.cat([torch.tensor(oracle_logits(model, ids))[skipped * (i > 0) :] for i, ids in enumerate(windows)])
        .double()
        .log_softmax(-1)
        for model in (original, other)
    )
    each = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)
    counts = torch.tensor([len(ids) - skipped * (i > 0) for i, ids in enumerate(windows)])
    sums = torch.stack([part.sum() for part in each.split(counts.tolist())])
    error = None  # Cochran's, for a mean over clusters
    if len(windows) > 1:
        error = ((sums - each.mean() * counts).std() / len(windows) ** 0.5 / counts.double().mean()).item()
    agreement = (p.argmax(-1) == q.argmax(-1)).double().mean().item()
    return len(p), each.mean().item(), error, each.quantile(0.99).item(), agreement


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("positions", [65536, 70])
def test_figures(tmp_path, positions, bos):
    config, tokenizer = CONFIGS["qwen3_5"] | {"max_position_embeddings": positions}, byte_tokenizer()
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="B $A", special_tokens=[("B", END_OF_TEXT)])
    oracles = random_model(config), random_model(config)
    oracles[1].model.layers[0].mlp.down_proj.weight.mul_(0.5)
    oracles[1].model.norm.weight.add_(0.5)  # so that the divergence differs by direction
    folder = write_tokenizer(tmp_path, tokenizer)
    models = [nybble.Model.from_arrays(config, arrays_of(oracle), device="cpu", tokenizer=folder) for oracle in oracles]

    ids, opening = tokenizer.encode(TEXT, add_special_tokens=False).ids, [END_OF_TEXT] * bos
    windows = [opening + ids[at : at + positions - bos] for at in range(0, len(ids), positions - bos)]
    counts = []
    (result,) = comparison.compare(models[0], models[1:], comparison.tokenized(models[0], [TEXT]), counts.append)
    for actual, expected in zip(result, expected_figures(*oracles, windows, bos), strict=True):
        assert actual == (None if expected is None else pytest.approx(expected, rel=1e-3))
    assert sum(counts) == result.tokens


def test_the_command_reports_on_what_it_wrote(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = CONFIGS["qwen3"]
    (tmp_path / "sample.txt").write_text(TEXT, encoding="utf-8-sig")
    source = write_source(tmp_path / "source", config)
    tensors = nybble.open_checkpoint(quantized(source, tmp_path / "out", "int4", "--compare", "~/sample.txt"))
    rounded = random_model(config)
    for name, array in arrays_of(rounded).items():
        if isinstance(tensors[name], nybble.Weight):
            array.copy_(torch.from_numpy(np.array(nybble.dequantize(tensors[name]))))
    ids = byte_tokenizer().encode(TEXT).ids
    count, divergence, _, _, agreement = expected_figures(random_model(config), rounded, [ids])

    report = dict(line.rsplit(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert float(report.pop("KL divergence")) == pytest.approx(divergence, rel=2e-3)
    assert report == {"Tokens": str(count), "Top-1 agreement": f"{agreement:.1%}"}


def compared(capsys, *arguments):
    status, out, err = run_command(capsys, "compare", *arguments, "--device", "cpu")
    return dict(re.split("  +", line) for line in out.splitlines()) if status == 0 else err


def test_any_two_models_on_documents(tmp_path, capsys):
    config, texts = CONFIGS["qwen3"], [TEXT, "Short.", TEXT.upper()]
    oracles = random_model(config), random_model(config, seed=1)
    write_gguf(tmp_path / "other.gguf", config, arrays_of(oracles[1]))
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    source = write_source(tmp_path / "source", config)
    report = compared(capsys, source, tmp_path / "other.gguf", "--text", tmp_path / "text.jsonl")

    figures = expected_figures(*oracles, [byte_tokenizer().encode(text).ids for text in texts])
    for label, expected in zip(("Tokens", "KL divergence", "Standard error", "99th percentile"), figures, strict=False):
        assert float(report[label]) == pytest.approx(expected, rel=0.05 if label == "Standard error" else 1e-3)
    count = oracles[0].num_parameters()
    assert report["Size"] == f"{4 * count / 1e6:.1f} MB, from {2 * count / 1e6:.1f} MB"


def test_a_model_against_itself_on_its_own_text(tmp_path, capsys):
    source = write_source(tmp_path / "source", CONFIGS["qwen3"] | {"max_position_embeddings": 40})
    report = compared(capsys, source, source)
    assert (report["KL divergence"], report["Top-1 agreement"]) == ("0", "100.0%")
    assert int(report["Tokens"]) > 500


def test_other_vocabularies_are_refused(tmp_path, capsys):
    a, b, c = (
        write_source(tmp_path / name, CONFIGS[kind])
        for name, kind in zip("abc", ("qwen3", "llama", "qwen3"), strict=True)
    )
    assert "have 401 and 1,001 tokens" in compared(capsys, a, b, "--text", __file__)
    tokenizer = json.loads((c / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {token: 255 - i for token, i in tokenizer["model"]["vocab"].items() if i < 256}
    (c / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "vocabularies differ" in compared(capsys, a, c, "--text", __file__)
