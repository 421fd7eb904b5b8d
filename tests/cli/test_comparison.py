"""The comparison of two models, against transformers' logits and torch's divergence."""

import numpy as np
import pytest
import torch
from tokenizers import processors

import nybble
from nybble.quantization import comparison
from support.checkpoints import END_OF_TEXT, byte_tokenizer, write_tokenizer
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
    divergence = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()
    return len(p), divergence, (p.argmax(-1) == q.argmax(-1)).double().mean().item()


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
    result = comparison.compare(*models, TEXT, counts.append)
    assert result == pytest.approx(expected_figures(*oracles, windows, bos), rel=1e-3)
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
    count, divergence, agreement = expected_figures(random_model(config), rounded, [byte_tokenizer().encode(TEXT).ids])

    report = dict(line.rsplit(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert float(report.pop("KL divergence")) == pytest.approx(divergence, rel=2e-3)
    assert report == {"Tokens": str(count), "Top-1 agreement": f"{agreement:.1%}"}
