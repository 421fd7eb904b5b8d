"""Tokenizers and chat templates against transformers."""

import dataclasses
import enum

import pytest
import transformers
from tokenizers import processors

import nybble
from support.checkpoints import CHATML, END_OF_TEXT, byte_tokenizer, write_json, write_tokenizer
from support.errors import refused
from support.models import SMOL, TINY, arrays_of, random_model

CONFIG = TINY["llama3"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Ça va? <b>你好</b>"},
    {"role": "assistant", "content": " Oui.\n"},
    {"role": "user", "content": "Why?"},
]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "a < b & 'c'"}}]
DEMANDING = """{{ bos_token }}{{ strftime_now("%%") }}
{% if tools is not none %}
    {{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}
{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% if message.role == "nobody" %}{{ raise_exception("no such\nrole") }}{% endif %}
    {% generation %}{{ message.content.strip() }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt and enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}
"""


def with_tokenizer(folder):
    return nybble.Model.from_arrays(CONFIG, arrays_of(random_model(CONFIG)), device="cpu", tokenizer=folder)


def oracle_chat(tokenizer, **options):
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False, **options)


def test_real_tokenizer():
    model, oracle = nybble.load(SMOL, device="cpu"), transformers.AutoTokenizer.from_pretrained(SMOL)
    for text in ["Hello, world", "  two\r\n\tlines ", "naïve e\u0301 🙂 日本語  1234", "<|im_end|> in the text", ""]:
        assert model.tokenize(text) == oracle.encode(text)
        assert model.detokenize(model.tokenize(text)) == text
    assert model.tokenize(CHAT) == oracle_chat(oracle)


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}, {"tools": TOOLS}])
def test_template_dialect_and_a_single_bos(tmp_path, options):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", END_OF_TEXT)])
    write_tokenizer(tmp_path, tokenizer, chat_template=DEMANDING, bos_token="<|endoftext|>", eos_token="<|im_end|>")
    model, oracle = with_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert model.tokenize(CHAT, template_options=options) == oracle_chat(oracle, **options)
    assert model.tokenize("Hi") == oracle.encode("Hi")
    assert model.tokenize("Hi")[0] == END_OF_TEXT


def test_where_templates_are_found(tmp_path):
    def rendered(**options):
        model = with_tokenizer(tmp_path)
        return model.detokenize(model.tokenize(CHAT, template_options=options))

    write_tokenizer(tmp_path)
    with refused("no chat template"):
        rendered()
    write_json(tmp_path / "chat_template.json", {"chat_template": "json"})
    assert rendered() == "json"
    write_tokenizer(tmp_path, chat_template=[{"name": name, "template": name} for name in ("tool_use", "default")])
    assert (rendered(), rendered(tools=TOOLS)) == ("default", "tool_use")
    (tmp_path / "chat_template.jinja").write_text("jinja")
    assert rendered() == rendered(tools=TOOLS) == "jinja"
    (tmp_path / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag"):
        (tmp_path / f"additional_chat_templates/{name}.jinja").write_text(name)
    assert (rendered(), rendered(tools=[]), rendered(chat_template="rag")) == ("jinja", "tool_use", "rag")
    with refused("chat_template is 'other', but must be one of .*'rag'"):
        rendered(chat_template="other")
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("")
    with refused("an empty chat template, 'tool_use'"):
        rendered(tools=TOOLS)


def test_tokens_that_only_the_config_lists(tmp_path):
    write_tokenizer(tmp_path, added_tokens_decoder={"259": {"content": "<|audio|>", "special": True}})
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a<|audio|>")
    assert with_tokenizer(tmp_path).tokenize("a<|audio|>") == expected
    assert expected[-1] == 259


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=32)
    assert len(with_tokenizer(write_tokenizer(tmp_path, tokenizer)).tokenize("ten bytes.")) == 10


def test_padding_ids_have_no_text(tmp_path):
    model = with_tokenizer(write_tokenizer(tmp_path))
    assert model.detokenize([*model.tokenize("a"), 1000, *model.tokenize("b")]) == "ab"
    with refused(r"ids\[0\] is 1001"):
        model.detokenize([1001])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content }}", "ab"),
        ("{{ messages[0].content + '' }}", "ab"),
        ("{{ messages[0].content if messages[0].content is string }}", "ab"),
        ("{{ messages[0].content | join('+', 'text') }}", "a+b"),
    ],
)
def test_text_parts_are_joined_unless_the_template_reads_them(tmp_path, template, expected):
    model = with_tokenizer(write_tokenizer(tmp_path, chat_template=template))
    chat = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert model.tokenize(chat) == model.tokenize(expected)
    assert model.tokenize(chat, template_options={"continue_final_message": True}) == model.tokenize(expected)


def test_continuing_the_last_message(tmp_path):
    template = "{% for m in messages %}({{ m.reasoning_content }}){{ m.content if m.role != 'x' }}.{% endfor %}"
    model = with_tokenizer(write_tokenizer(tmp_path, chat_template=template))

    def rendered(field=True, role="assistant", **options):
        chat = [{"role": role, "content": "So ", "reasoning_content": "Hm"}]
        return model.detokenize(model.tokenize(chat, template_options={"continue_final_message": field, **options}))

    assert (rendered(False), rendered(), rendered("reasoning_content")) == ("(Hm)So .", "(Hm)So ", "(Hm")
    with refused("both continue_final_message and add_generation_prompt"):
        rendered(add_generation_prompt=True)
    with refused("has no 'name' to continue"):
        rendered("name")
    with refused("leaves the last message out"):
        rendered(role="x")


def test_messages_as_clients_make_them(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.reasoning_content }} {{ m.content }}{{ m.tool_calls }}{% endfor %}"
    )
    model = with_tokenizer(write_tokenizer(tmp_path, chat_template=template))
    role, call = enum.Enum("Role", {"A": "assistant"}, type=str).A, dataclasses.make_dataclass("Call", ["id"])(7)
    chat = [{"role": role, "content": None, "reasoning": "Hm", "tool_calls": [call]}]
    assert model.tokenize(chat) == model.tokenize("assistant Hm [{'id': 7}]")
    with refused("template_options holds <built-in function len>", TypeError):
        model.tokenize(chat, template_options={"tools": [len]})
    chat[0]["tool_calls"] = chat
    with refused("holds itself"):
        model.tokenize(chat)


@pytest.mark.parametrize(
    ("template", "prompt", "kind", "message"),
    [
        (DEMANDING, [{"role": "nobody", "content": ""}], ValueError, "no such role"),
        ("{% if %}", CHAT, ValueError, "chat template failed"),
        ("{{ messages.__class__.__name__ }}", CHAT, ValueError, "unsafe"),
        ("{{ messages[0].clear() }}", CHAT, ValueError, "unsafe"),
        (CHATML, [{"content": "Hi"}], ValueError, r"prompt\[0\].*needs a role"),
        (CHATML, [{"role": "user"}], TypeError, "content is None"),
        (CHATML, [{"role": "user", "content": [{"type": "image"}]}], TypeError, "must be text"),
        (CHATML, [CHAT[0], "Hi"], TypeError, r"prompt\[1\] is 'Hi'"),
        (CHATML, CHAT[0], TypeError, "a list of messages"),
        (CHATML, None, TypeError, "prompt is None"),
        (CHATML, [{"role": "user", "content": "caf\udce9"}], ValueError, "valid Unicode"),
        pytest.param("a" * 1_000_001, CHAT, ValueError, "the limit is 1,000,000", id="long"),
        (CHATML, "caf\udce9", ValueError, "valid Unicode"),
    ],
)
def test_bad_prompts_and_templates(tmp_path, template, prompt, kind, message):
    model = with_tokenizer(write_tokenizer(tmp_path, chat_template=template))
    with refused(message, kind):
        model.tokenize(prompt)
