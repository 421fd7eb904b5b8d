"""The MTP head against transformers' own layers, since a wrong head still gives the right text; and n-gram lookup."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import nybble
from nybble.engine.drafters import longest_match, ngram_drafts
from nybble.engine.speed import bytes_per_token
from nybble.layers import Linear, draft_vocabulary, find
from support.gguf_models import write_gguf
from support.models import TINY, arrays_of, random_model, random_tokens, relative_error
from support.mtp import CONFIGS, DRAFTS, WithHead, draft_logits, started, with_head
from support.quantizing import quantized, write_source


def drafted_ids(source):
    return np.concatenate(draft_vocabulary(source.config["vocab_size"]))


def error_of(model, source, request=None, seen=slice(None)):
    request = request or started(model, random_tokens(source.config, 63))[1]
    logits, expected = draft_logits(model, request), source.draft_logits(request.tokens, DRAFTS, seen)
    ids = drafted_ids(source)
    assert (np.delete(logits, ids, axis=1) == -np.inf).all()
    return max(map(relative_error, logits[:, ids], expected[:, ids]))


def from_arrays(source, device="cpu", arrays=None, **options):
    return nybble.Model.from_arrays(source.config, arrays or source.arrays, device=device, **options)


@pytest.mark.parametrize("name", CONFIGS)
def test_chained_drafts_have_the_logits_of_transformers(where, name):
    """On a GPU, within 1.5 times the error of transformers' own bf16. The first prompt's drafts cross a page."""
    source, ours, exact, rounded = with_head(name), [], [], []
    model, ids = from_arrays(source, where, speculate="mtp"), drafted_ids(source)
    for length in (63, 2, 9, 17) if name != "many-tokens" else (63, 2):
        _, request = started(model, random_tokens(source.config, length, seed=length))
        ours.append(draft_logits(model, request)[:, ids])
        exact.append(source.draft_logits(request.tokens, DRAFTS)[:, ids])
        rounded.append(source.in_bf16().draft_logits(request.tokens, DRAFTS)[:, ids])
    assert relative_error(ours, exact) < (1e-5 if where == "cpu" else 1.5 * relative_error(rounded, exact))


@pytest.mark.parametrize("name", ["dense", "moe"])
def test_the_head_from_files(tmp_path, name):
    source = with_head(name)
    assert (
        error_of(nybble.load(write_gguf(tmp_path / "m.gguf", source.config, source.arrays), device="cpu"), source)
        < 1e-4
    )
    source.model.config.save_pretrained(folder := tmp_path / "folder")
    save_file({name: array.contiguous() for name, array in source.arrays.items()}, folder / "model.safetensors")
    assert error_of(nybble.load(folder, device="cpu"), source) < 1e-4


@pytest.mark.parametrize("flags", [(), ("--calibration", "self", "--tokens", 256)])
def test_nybble_quantize_keeps_the_head(tmp_path, flags):
    source = with_head("many-tokens")
    folder = quantized(
        write_source(tmp_path / "source", source.config, source.arrays), tmp_path / "out", "int8", *flags
    )
    assert error_of(nybble.load(folder, device="cpu", speculate="mtp"), source) < 0.1


def test_the_heads_cache_follows_chunks_and_rounds():
    source = with_head("dense")
    model = from_arrays(source)
    model._backend.chunk_tokens = 48
    engine, request = started(model, random_tokens(source.config, 120))
    assert error_of(model, source, request) < 1e-4
    truth = from_arrays(source, speculate=None).generate(list(request.tokens), max_tokens=12).tokens
    engine._speculator._drafts = lambda row, count: [*truth[len(request.pieces) - 1 :][:2], 0]
    engine._speculator.wanted = lambda request: 3
    for _ in range(3):
        engine.step()
    assert request.accepted == 6
    assert error_of(model, source, request) < 1e-4


def test_the_head_goes_on_after_tokens_that_it_has_missed():
    source = with_head("dense")
    model = from_arrays(source)
    engine, request = started(model, random_tokens(source.config, 20))
    engine._speculator.policy(request).resume_at = 25
    while len(request.tokens) < 26:  # four plain steps, and one for the head to catch up
        engine.step()
    assert error_of(model, source, request, seen=[*range(19), 24]) < 1e-4


def test_the_head_is_no_part_of_the_model():
    source = with_head("dense")
    with_it, without = from_arrays(source), from_arrays(source, speculate="ngram")
    assert with_it._architecture.mtp
    assert without._architecture.mtp is None
    assert with_it._backend.pages.entry_bytes == without._backend.pages.entry_bytes
    assert bytes_per_token(with_it._architecture, 99) == bytes_per_token(without._architecture, 99)


def test_an_update_replaces_the_head_or_keeps_it(where):
    old, new = with_head("dense"), with_head("dense", seed=5)
    model, fresh = from_arrays(old, where, speculate="mtp"), from_arrays(new, where, speculate="mtp")
    expected = draft_logits(fresh, started(fresh, [1, 2, 3])[1])
    model.update(new.arrays)
    model.update(arrays_of(new.model))
    np.testing.assert_array_equal(draft_logits(model, started(model, [1, 2, 3])[1]), expected)
    with pytest.raises(ValueError, match=r"mtp\.norm\.weight of the MTP head is missing"):
        model.update({name: array for name, array in old.arrays.items() if name != "mtp.norm.weight"})


def test_quantizing_while_loading_includes_the_head():
    source = with_head("many-tokens")
    model = from_arrays(source, quantize="int8")
    names = {part.name for linear in find(Linear, model._architecture.mtp) for part in linear.parts}
    assert names - model._low_bit_bytes.keys() == set()
    assert 1e-3 < error_of(model, source) < 0.1


def test_drafts_read_their_rows_of_a_low_bit_head_in_place(device):
    source = with_head("many-tokens")
    names = "model.embed_tokens.weight", "mtp.fc.weight"
    arrays = source.arrays | {name: nybble.quantize(source.arrays[name].numpy(), "int8") for name in names}
    assert error_of(from_arrays(source, "cuda", arrays, speculate="mtp"), source) < 0.1


def test_auto_leaves_out_a_head_that_a_gpu_would_not_use(device):
    kept = [bool(from_arrays(with_head(name), "cuda")._architecture.mtp) for name in ("dense", "moe")]
    assert kept == [device.kernels.has_bf16, False]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (
            "mtp.layers.0.self_attn.k_proj.weight",
            None,
            "(k_proj.weight of the MTP head is missing|no tensor blk.2.attn_k)",
        ),
        ("mtp.fc.weight", torch.ones(72, 72), r"(mtp.fc|eh_proj).weight has shape \[72, 72\]"),
    ],
)
def test_a_head_that_is_unfit_is_refused_only_if_it_was_asked_for(tmp_path, name, value, message):
    source = with_head("dense")
    arrays = {key: array for key, array in (source.arrays | {name: value}).items() if array is not None}
    path = write_gguf(tmp_path / "m.gguf", source.config, arrays)
    for load in (lambda **o: from_arrays(source, "cpu", arrays, **o), lambda **o: nybble.load(path, device="cpu", **o)):
        assert load()._architecture.mtp is None
        with pytest.raises(ValueError, match=f"speculate is 'mtp', but .*{message}"):
            load(speculate="mtp")


@pytest.mark.parametrize(("speculate", "message"), [("mtp", "has no MTP head"), ("eagle", "speculate is 'eagle'")])
def test_drafters_that_there_are_not(speculate, message):
    with pytest.raises(ValueError, match=message):
        nybble.Model.from_arrays(TINY["llama"], arrays_of(random_model(TINY["llama"])), speculate=speculate)


def test_the_draft_vocabulary():
    assert draft_vocabulary(248320) == [range(32768), range(247000, 248320)]
    assert draft_vocabulary(35003) == [range(32768), range(33680, 35003)]
    assert draft_vocabulary(34095) == [range(34095)]


def test_ngrams_against_a_plain_search():
    rng = np.random.default_rng(0)
    for _ in range(300):
        tokens = rng.choice([0, 1, 256, 1 << 16][: rng.integers(1, 5)], rng.integers(1, 50)).tolist()
        pairs = ((n, end) for end in range(len(tokens)) for n in range(1, min(end, 16) + 1))
        length, end = max(((n, end) for n, end in pairs if tokens[end - n : end] == tokens[-n:]), default=(0, 0))
        assert longest_match(tokens) == (length, end)
        assert ngram_drafts(tokens, 7) == (tokens[end:] * 7)[: 7 if length else 0]


def test_auto_loads_without_a_head_that_cannot_be_quantized():
    source = with_head("dense")
    spoiled = source.arrays | {"mtp.fc.weight": source.fc * torch.nan}
    expected = from_arrays(source, speculate=None, quantize="int8").generate([1, 2], max_tokens=3)
    model = from_arrays(source, "cpu", spoiled, quantize="int8")
    assert (model._backend.drafter, model.generate([1, 2], max_tokens=3)) == (None, expected)


def test_auto_loads_without_a_head_that_does_not_fit(device, monkeypatch):
    source = with_head("dense")

    def allocate(nbytes, purpose, allocate=device.allocate):
        if purpose == "drafting":
            raise MemoryError
        return allocate(nbytes, purpose)

    monkeypatch.setattr(device, "allocate", allocate)
    assert from_arrays(source, "cuda")._backend.drafter is None
    with pytest.raises(MemoryError):
        from_arrays(source, "cuda", speculate="mtp")


def test_auto_leaves_out_the_head_of_a_model_too_wide_for_two_tokens(device):
    source = WithHead(CONFIGS["dense"] | {"intermediate_size": 17408, "hidden_size": 8})
    assert from_arrays(source, "cuda")._backend.drafter is None
