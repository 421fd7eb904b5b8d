"""Kimi's tiktoken.model, against tiktoken itself."""

from base64 import b64encode

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble.checkpoint import Checkpoint
from nybble.text import Text
from support.checkpoints import write_json
from support.errors import refused

UPPER, LOWER = (rf"[{own}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for own in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = [r"\p{Han}+", WORD % f"{UPPER}*{LOWER}+", WORD % f"{UPPER}+{LOWER}*", r"\p{N}{1,3}"]
PATTERN = "|".join([*WORDS, r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])
SAMPLE = "I'M getHTTPServer's 你好Kimi です é\u0301 12345;\n/x  aaaaa\r\n\t🙂 the then"


def folder_with(path, ranks, added, kind="TikTokenTokenizer"):
    (path / "tiktoken.model").write_text("".join(f"{b64encode(data).decode()} {i}\n" for data, i in ranks.items()))
    entries = {str(i): {"content": token, "special": True} for token, i in added.items()}
    write_json(path / "tokenizer_config.json", {"tokenizer_class": kind, "added_tokens_decoder": entries})
    return Checkpoint(path)


@pytest.fixture(scope="module")
def ranks():
    """Tokens that cross every kind of boundary, so that a wrong split shows."""
    data = SAMPLE.encode()
    pieces = [data[i : i + length] for length in (2, 3, 4, 6) for i in range(len(data) - length + 1)]
    return {piece: i for i, piece in enumerate(dict.fromkeys([*(bytes([i]) for i in range(256)), *pieces]))}


def test_ids_are_those_of_tiktoken(tmp_path, ranks):
    added = {"[BOS]": len(ranks), "<|im_end|>": len(ranks) + 3}
    text = Text.find(folder_with(tmp_path, ranks, added))
    oracle = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=added)
    pieces = st.sampled_from([*added, *(SAMPLE[i : i + 7] for i in range(len(SAMPLE)))])

    @settings(derandomize=True, database=None, deadline=None, max_examples=200)
    @given(st.lists(pieces).map("".join) | st.just(SAMPLE))
    def check(prompt):
        assert text.encode(prompt) == oracle.encode(prompt, allowed_special="all")
        assert text.decode(text.encode(prompt)) == prompt

    check()


def test_other_and_damaged_files(tmp_path, ranks):
    assert Text.find(folder_with(tmp_path, ranks, {}, "QWenTokenizer")) is None
    with refused("the id 1000000000, but tiktoken.model has only"):
        Text.find(folder_with(tmp_path, ranks, {"[BOS]": 10**9}))
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with refused("tokenizer .* cannot be read"):
        Text.find(Checkpoint(tmp_path))
