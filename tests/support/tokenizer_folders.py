"""Small tokenizers of the three kinds, and folders with random settings around them."""

import functools
import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from support.checkpoints import write_json

KINDS = ("byte-level", "metaspace", "byte fallback")
WORDS = [
    *(
        "Hello",
        "the",
        "user",
        "assistant",
        "it's",
        "I'LL",
        "naïve",
        "cafe\u0301",
        "café",
        "नमस्ते",
        "日本語",
        "🙂",
        "\ufb01n",
    ),
    *("1234", "7", " ", " ", "  ", "    ", "\n", "\n\n", "\t", ".", " ,", "a < b", "[0]", "x|y", "<b>", "▁", "kiwi"),
]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
UNFLAGGED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
ORDINARY = ["kiwi", "    ", "<b>"]  # added tokens that are no markers

TEMPLATE = """{{ bos_token }}
{%- if tools %}<|im_start|>tools
{{ tools | tojson }}{{ tools | tojson(ensure_ascii=true) }}{{ tools | string }}<|im_end|>
{% endif %}
{%- for document in documents or [] %}{{ document.title }}: {{ document.text }}{{ eos_token }}{% endfor %}
{%- for m in messages %}
    {%- set content = m.content or "" %}
    {%- if m.role == "assistant" and "</think>" in content and not loop.last %}
        {%- set content = content.split("</think>")[-1] %}
    {%- endif %}
    {{- "<|im_start|>" + m.role + "\n" }}
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {%- if m.role == "tool" %}<tool_response>{{ content }}</tool_response>
    {%- else %}{{ content | trim if trims else content }}{% endif %}
    {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}"""


@functools.cache
def _learned(kind):
    """Merges that cross every kind of boundary, so that a wrong split shows."""
    tokenizer, alphabet = Tokenizer(models.BPE()), [*map(chr, range(33, 127)), "\n"]
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    words = [word for word in WORDS if kind == "byte-level" or word not in ("日本語", "🙂")]
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + 150, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([a + gap + b for a in words for b in words for gap in ("", " ")], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), list(map(tuple, model["merges"]))


def tokenizer_of(kind, *, unigram=False, normalizer=None, scheme="first"):
    """Without its added tokens."""
    pieces, merges = _learned(kind)
    if kind != "byte-level":
        pieces = [*SPECIAL[:3], *(f"<0x{byte:02X}>" for byte in range(256) if kind == "byte fallback"), *pieces]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    if kind == "byte-level":
        tokenizer = Tokenizer(models.BPE(vocabulary, merges))
        first = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+"), "isolated")
        bytewise = pre_tokenizers.ByteLevel(add_prefix_space=scheme == "always", use_regex=False)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([first, bytewise]), decoders.ByteLevel()
    elif kind == "metaspace":
        scores = [(piece, -1.0) for piece in pieces]
        tokenizer = Tokenizer(
            models.Unigram(scores, 0) if unigram else models.BPE(vocabulary, merges, unk_token="<unk>")
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    else:  # as Llama 2's file has it
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
    if normalizer:
        tokenizer.normalizer = normalizer
    return tokenizer


def with_markers(tokenizer):
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in (*UNFLAGGED, *ORDINARY)])
    return tokenizer


def random_text(random):
    return "".join(random.choices(WORDS, k=random.randrange(8)))


def write_random_folder(folder, kind, random):
    def chance(probability=0.3):
        return random.random() < probability

    def flags(token="<s>"):
        strips = ("lstrip", "rstrip") if token.strip() else ()  # the library panics if spaces strip spaces
        return {flag: chance(0.2) for flag in (*strips, "normalized", "single_word")}

    def some(**choices):
        return {key: random.choice(values) for key, values in choices.items() if chance(0.5)}

    unigram = kind == "metaspace" and chance()
    normalizer = random.choice([None, normalizers.NFC(), normalizers.NFKC()])
    scheme = random.choice(["first", "always", "never"])
    tokenizer = tokenizer_of(kind, unigram=unigram, normalizer=normalizer, scheme=scheme)
    tokenizer.add_tokens([AddedToken(t, special=t in SPECIAL, **flags(t)) for t in (*SPECIAL, *UNFLAGGED, *ORDINARY)])
    if layout := random.choice([None, "$A", "<s> $A", "<s> $A </s>"]):
        ends = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
        tokenizer.post_processor = processors.TemplateProcessing(layout, special_tokens=ends)
    elif kind == "byte-level" and chance():
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)

    own = ["GPT2", "Qwen2", "Qwen3_5", "GPTNeoX"] if kind == "byte-level" else ["Llama", "Llama", "CodeLlama"]
    classes = [f"{name}Tokenizer{suffix}" for name in own * (not unigram) for suffix in ("", "Fast")]
    classes += ["PreTrainedTokenizerFast", "TokenizersBackend"]
    model_types = ["llama", "llama", "llama", "granite", "granitemoe", "olmo2"]
    model_types += ["qwen3", "qwen3_moe", "qwen2", "qwen3_5_text", "qwen4", "qwen4_moe_text"] * (kind == "byte-level")
    config = {"model_type": random.choice(model_types)}
    settings = some(
        **{key: [True, False] for key in ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token")},
        split_special_tokens=[False, False, True],
        bos_token=["<s>", None, {"__type": "AddedToken", "content": "<s>", **flags()}],
        eos_token=["</s>", "<|im_end|>"],
        unk_token=["<unk>"],
        pad_token=["<pad>", "</s>", "<think>"],
        image_token=["<image>"],
    )
    settings |= random.choice(
        [
            {},
            {"additional_special_tokens": ["<|im_start|>", "<extra>"]},
            {"extra_special_tokens": ["<extra>"]},
            {"extra_special_tokens": {"audio_token": "<extra>"}},
        ]
    )
    random.choice([settings] * 6 + [config, {}])["tokenizer_class"] = random.choice(classes)

    folder.mkdir()
    if chance(0.6):
        added = {i: token.__getstate__() for i, token in tokenizer.get_added_tokens_decoder().items()}
        added = {i: token | flags(token["content"]) if chance(0.2) else token for i, token in added.items()}
        late = {tokenizer.get_vocab_size(): {"content": "<late>", "special": chance()}}
        settings["added_tokens_decoder"] = added | late if chance() else added
    if chance():
        older = some(bos_token=["<|im_start|>"], eos_token=[{"content": "</s>", **flags()}], sep_token=["<sep>"])
        write_json(folder / "special_tokens_map.json", older | some(additional_special_tokens=[["<old>"]]))
    if chance():
        write_json(folder / "added_tokens.json", {"<late>": tokenizer.get_vocab_size()})
    if chance():
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        if chance(0.5):
            (folder / "additional_chat_templates").mkdir()
            (folder / "additional_chat_templates/tool_use.jinja").write_text("With tools. " + TEMPLATE)
    else:
        named = [{"name": name, "template": name + TEMPLATE} for name in ("default", "tool_use")]
        settings["chat_template"] = random.choice([TEMPLATE, named])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "config.json", config)
    return folder
