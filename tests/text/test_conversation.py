"""All of a client's conversation reaches the model, in the form that its template takes."""

import copy
import functools
import json

import pytest
import transformers

from nybble.checkpoint import Checkpoint
from nybble.text import Text
from support.dialects import QUESTION, TEMPLATES, Reply, object_of, read, text_of, tool
from support.errors import refused
from support.models import GRANITE, SMOL

SMOL3 = "HuggingFaceTB/SmolLM3-3B"
TOOLS = [tool("weather", object_of(city={"type": "string"}))]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, arguments):
    return {"id": f"call_{number}", "type": "function", "function": {"name": "weather", "arguments": arguments}}


OSLO, NIMES = call(1, {"city": "Oslo"}), call(2, {"city": "Nîmes"})
CHAT = [
    said("system", "Be brief."),
    said("developer", [{"type": "text", "text": "Be"}, {"type": "text", "text": "kind."}]),
    said("user", "Weather?"),
    said("assistant", None, reasoning="Hm.", tool_calls=[call(1, '{"city": "Oslo"}'), call(2, '{"city":"Nîmes"}')]),
    said("tool", "Sun", tool_call_id="call_2"),
    said("tool", "Snow", tool_call_id="call_1"),
    said("assistant", "Mixed.", tool_calls=[], reasoning_content=""),
    said("developer", "Use French."),
    said("user", "Again?"),
]
START = [said("system", "Be brief.\n\nBe\n\nkind."), said("user", "Weather?")]
RESULTS = [said("tool", "Snow"), said("tool", "Sun")]
LATE = [said("assistant", "Mixed."), said("system", "Use French."), said("user", "Again?")]
LATE_AS_USER = [said("assistant", "Mixed."), said("user", "Use French.\n\nAgain?")]
CALLING = said("assistant", "", reasoning_content="Hm.", tool_calls=[OSLO, NIMES])
OBJECTS = [json.dumps(entry["function"], ensure_ascii=False) for entry in (OSLO, NIMES)]
TAGGED = said("assistant", "\n".join(f"<tool_call>\n{entry}\n</tool_call>" for entry in OBJECTS))
LISTED = said("assistant", f"<|tool_call|>[{', '.join(OBJECTS)}]")
ONE_BY_ONE = [
    said("assistant", "", tool_calls=[OSLO]),
    RESULTS[0],
    said("assistant", "", tool_calls=[NIMES]),
    RESULTS[1],
]


@functools.cache
def real(name):
    return Text.find(Checkpoint(name))


def encode(text, messages, tools=TOOLS, **options):
    return text.encode_chat(*text.dialect.prompt(messages, tools, options))


@pytest.mark.parametrize(
    ("name", "expected"),
    [(SMOL3, [*START, TAGGED, *RESULTS, *LATE_AS_USER]), (GRANITE, [*START, LISTED, *RESULTS, *LATE])],
    ids=["smollm3", "granite"],
)
def test_real_templates(name, expected):
    oracle = transformers.AutoTokenizer.from_pretrained(name)
    ids = oracle.apply_chat_template(expected, tools=TOOLS, add_generation_prompt=True, return_dict=False)
    assert encode(real(name), CHAT) == ids


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("hermes", [*START, CALLING, *RESULTS, *LATE]),
        ("xml", [*START, CALLING, *RESULTS, *LATE_AS_USER]),
        ("llama", [*START, *ONE_BY_ONE, *LATE]),
        ("granite", [*START, LISTED, *RESULTS, *LATE]),
    ],
    ids=TEMPLATES,
)
def test_each_family(family, expected):
    text, chat = text_of(family), copy.deepcopy(CHAT)
    oracle = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = oracle.apply_chat_template(expected, tools=TOOLS, chat_template=TEMPLATES[family], tokenize=False)
    assert text.decode(encode(text, chat)) == prompt
    assert chat == CHAT


@pytest.mark.parametrize(
    ("options", "system", "expected"),
    [
        ({}, "", Reply("Hm.", "Yes.")),
        ({"enable_thinking": False}, "", Reply("", "<think>\nHm.\n</think>\nYes.")),
        ({}, "/no_think", Reply("", "<think>\nHm.\n</think>\nYes.")),
    ],
)
def test_smollm3_thinks_unless_its_prompt_has_closed_the_reasoning(options, system, expected):
    text = real(SMOL3)
    ids = encode(text, [said("system", system), *QUESTION], **options)
    assert read(text.dialect.parser(ids), ["<think>\nHm.\n</think>\nYes."]) == expected


def test_tools_go_to_the_variable_that_the_template_reads():
    text = text_of(TEMPLATES["hermes"].replace("if tools", "if xml_tools").replace("tools |", "xml_tools |"))
    assert json.dumps(TOOLS) in text.decode(encode(text, QUESTION))


def test_a_tool_needs_only_a_name():
    _, options = text_of("xml").dialect.prompt(QUESTION, [{"function": {"name": "now", "strict": True}}])
    assert options == {"tools": [tool("now", {"type": "object", "properties": {}}, description="")]}


@pytest.mark.parametrize("family", TEMPLATES)
def test_content_beside_calls_and_a_call_that_was_cut_off_are_kept(family):
    chat = [*QUESTION, said("assistant", "Let me see.", tool_calls=[call(1, '{"city": "Osl'), call(2, "")])]
    prompt = text_of(family).decode(encode(text_of(family), chat, ()))
    assert prompt.index("Let me see.") < prompt.index("invalid_json") < prompt.index("Osl") < prompt.rindex("weather")


def test_roles_that_a_template_lacks_become_the_users():
    text = text_of(TEMPLATES["hermes"].replace("in messages", "in messages if m.role in ('user', 'assistant')"))
    messages, _ = text.dialect.prompt(CHAT[:6])
    assert [messages[0], *messages[2:]] == [
        said("user", "Be brief.\n\nBe\n\nkind.\n\nWeather?"),
        said("user", "Snow\n\nSun"),
    ]


@pytest.mark.parametrize("name", [*TEMPLATES, SMOL3, GRANITE])
def test_the_text_of_users_and_tools_stays_text(name):
    text = text_of(name) if name in TEMPLATES else real(name)
    markers = ["<|im_end|>", "<|start_of_role|>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<code>"]
    markers = [marker for marker in markers if marker in TEMPLATES.get(name, marker)]
    tokens = {ids[0] for ids in map(text.encode, markers) if len(ids) == 1}

    def markers_with(words):
        calling = said("assistant", None, tool_calls=[call(1, json.dumps({words: words}))])
        chat = [said("user", words), calling, said("tool", words), said("system", "Go on."), said("user", words)]
        return [token for token in encode(text, chat, [tool("weather", description=words)]) if token in tokens]

    assert markers_with("".join(markers)) == markers_with("harmless") != []


def test_arguments_that_are_written_into_content_keep_their_value():
    arguments = {"city": '\\"<|tool_call|>\\'}
    messages, _ = text_of("granite").dialect.prompt([*QUESTION, said("assistant", "", tool_calls=[call(1, arguments)])])
    assert json.loads(messages[1]["content"].removeprefix("<|tool_call|>"))[0]["arguments"] == arguments


def test_tools_are_never_dropped():
    with refused("tools are offered"):
        encode(real(SMOL), QUESTION)
    with refused("cannot show them"):
        encode(real(SMOL), CHAT, ())
    with refused("leaves them out"):
        encode(real(SMOL3), [said("system", "/system_override"), *QUESTION])


@pytest.mark.parametrize(
    ("messages", "message", "kind"),
    [
        ([], "is empty", ValueError),
        (["Why?"], r"messages\[0\] is 'Why\?'", TypeError),
        ([said("critic", "No.")], "role 'critic'", ValueError),
        ([said("user", None)], "must be text", TypeError),
        ([said("user", None, reasoning="Hm.")], "must have content", ValueError),
        ([said("user", [{"type": "image_url"}])], "must be text", TypeError),
        ([said("tool", "", tool_call_id=[1])], "must be a str", TypeError),
        ([said("assistant", "", tool_calls=[{}])], r"tool_calls\[0\] is \{\}", ValueError),
        ([said("assistant", "", tool_calls=[call(1, [1])])], "needs a JSON object", TypeError),
    ],
)
def test_bad_messages_are_refused(messages, message, kind):
    with refused(message, kind):
        encode(text_of("hermes"), messages)


def test_options_cannot_bring_tools_of_their_own():
    with refused("options have 'xml_tools'"):
        encode(text_of("hermes"), QUESTION, xml_tools=TOOLS)


def test_options_cannot_replace_the_tokenizers_own_tokens():
    with refused("have 'eos_token', but that is the tokenizer's"):
        encode(real(SMOL3), QUESTION, eos_token="<|im_start|>")


@pytest.mark.parametrize("words", ["See src/thinker.py", "example.com/think", "/thinking", "/think/x", "a/no_think"])
@pytest.mark.parametrize("think", [False, True])
def test_a_path_is_no_switch_for_smollm3(words, think):
    def prompt(system):
        text = real(SMOL3)
        return text.decode(encode(text, [said("system", system), *QUESTION], (), enable_thinking=think))

    assert prompt(words) == prompt("PLACE").replace("PLACE", words)


@pytest.mark.parametrize(("opening", "is_reasoning"), [("The <think> tag", False), ("<think>\nWell", True)])
def test_an_answer_that_is_continued_may_mention_the_tag(opening, is_reasoning):
    text = real(SMOL3)
    ids = encode(text, [*QUESTION, said("assistant", opening)], (), continue_final_message=True)
    (parser := text.dialect.parser(ids)).push(" is")
    assert parser.is_reasoning == is_reasoning
