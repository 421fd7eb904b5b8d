"""Replies become reasoning, content and calls, however their text is split."""

import ast
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble.text.replies import CallArguments, CallStart, Content, Reasoning
from support.dialects import (
    FUZZED,
    MARKERS,
    TEMPLATES,
    THINKERS,
    Reply,
    answered,
    barred,
    object_of,
    prompt_of,
    read,
    text_of,
    thought,
    tool,
    written,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

TOOLS = [tool("f", object_of(s={"type": "string"}, n={"type": "integer"}, o={"type": "object"})), tool("g")]
F, G = ("f", {"s": "a", "n": 1}), ("g", {})
SCRAPS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<tool", "</", "<"),
    *("<function=f>", "<function=", "</function>", "<parameter=s>", "<parameter=n>", "<parameter=", "</parameter>"),
    *(
        '{"name": "f", "arguments": ',
        '{"name": "g"',
        '"parameters": ',
        '"type": "function", ',
        '{"s": "',
        '"s"',
        "null",
    ),
    *'{}[],:;"\\ \n\n1aé🙂',
]
MORE_SCRAPS = {
    "gemma": ["<|channel>thought", "call:f{", "s:", "None"],
    "olmo": ["f(", "s=", ")", "'", "(", "True"],
    "harmony": ["assistant", "analysis", "final", " to=functions.f", "json", "<|channel|>analysis<|message|>"],
    "mistral": ["f"],
    "glm": ["f", "<arg_key>s</arg_key>", "<arg_key>o</arg_key><arg_value>"],
    "minimax": ['<invoke name="f">', '<parameter name="s">', '<parameter name="o">', "</invoke>"],
    "dsml": [
        barred(f"<{tag}>")
        for tag in (
            "|DSML|tool_calls",
            '|DSML|invoke name="f"',
            "/|DSML|parameter",
            '|DSML|parameter name="s" string="false"',
        )
    ],
}
# Where nothing is escaped, no value can hold these.
AMBIGUOUS = {
    "xml": ("<parameter=", "</parameter>", "</function>"),
    "gemma": ('<|"|>',),
    "glm": ("</arg_value>",),
    "minimax": ("</parameter>",),
    "dsml": (barred("</|DSML|parameter>"),),
}


def scraps_of(family):
    own = [*MARKERS.get(family, "").split(), *MORE_SCRAPS.get(family, ())]
    return [*own, *own, *SCRAPS]


def for_examples(check):
    """The families in `MARKERS` share much of their code with the others, and get fewer examples."""

    def test(family):
        count = 50 if family in MARKERS else seeded.max_examples
        settings(seeded, max_examples=count)(given(data=st.data())(lambda data: check(family, data)))()

    return test


def parser_of(family, tools=TOOLS, thinking=False, **options):
    text = text_of(family)
    return text.dialect.parser(prompt_of(text, thinking), tools, **options)


def parse(family, reply, truncated=False, **options):
    whole = read(parser_of(family, **options), [reply], truncated)
    assert read(parser_of(family, **options), reply, truncated) == whole  # a character at a time
    return whole


def noise(family):
    whole = written(family, F, G)
    parts = st.builds(lambda a, b: whole[a:b], st.sampled_from([0, 0, 12, 30]), st.integers(0, len(whole)))
    return st.lists(st.sampled_from([*scraps_of(family), whole]) | parts, max_size=12).map("".join)


@pytest.mark.parametrize("family", FUZZED)
@seeded
@given(data=st.data(), thinking=st.booleans(), truncated=st.booleans(), json_answer=st.booleans())
def test_any_split_parses_alike(family, data, thinking, truncated, json_answer):
    reply = data.draw(noise(family))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(reply)), max_size=8)))
    pieces = [reply[a:b] for a, b in pairwise([0, *cuts, len(reply)])]
    options = {"thinking": thinking, "json_answer": json_answer}
    assert read(parser_of(family, **options), pieces, truncated) == parse(family, reply, truncated, **options)


@pytest.mark.parametrize("family", [family for family in TEMPLATES if family != "harmony"])  # whose headers are no text
@for_examples
def test_a_reply_without_calls_loses_nothing(family, data):
    reply = "So " + data.draw(noise(family))
    assert parse(family, reply, tools=[]) == Reply(content=reply)
    parsed = parse(family, reply)
    assert parsed.calls or parsed == Reply(content=reply)


@pytest.mark.parametrize("family", TEMPLATES)
@for_examples
def test_calls_come_back_as_they_were_written(family, data):
    scraps = [scrap for scrap in scraps_of(family) if not scrap.startswith(AMBIGUOUS.get(family, ()))]
    strings = st.lists(st.sampled_from(scraps), max_size=6).map("".join)
    values = st.recursive(st.none() | st.booleans() | st.floats(-1e30, 1e30) | strings, st.lists, max_leaves=4)
    optional = {"s": strings, "n": st.integers(), "o": st.dictionaries(strings, values, max_size=2)}
    calls = data.draw(
        st.lists(st.tuples(st.just("f"), st.fixed_dictionaries({}, optional=optional)), min_size=1, max_size=3)
    )
    assert parse(family, written(family, *calls)) == Reply(calls=tuple(calls))


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_reply_that_ends_within_a_call_says_so(family):
    reply = written(family, G, ("f", {"s": "Paris"}))
    for end in range(reply.index("Paris"), reply.index("Paris") + 6):
        for truncated in (False, True):
            parser = parser_of(family)
            parsed = read(parser, [reply[:end]], truncated)
            assert (parsed.content, parsed.calls[0], parsed.cut_off, parser.broken) == ("", G, True, {1})
            assert '{"s": "Paris'.startswith(parsed.calls[1][1])


@pytest.mark.parametrize("family", [family for family in TEMPLATES if family not in ("llama", "harmony")])
def test_a_truncated_reply_shows_no_markup(family):
    reply = written(family, F)
    for end in range(reply.index("]" if "mistral" in family else ">") + 1, len(reply)):
        assert parse(family, "Well.\n" + reply[:end], truncated=True).content == "Well."


@pytest.mark.parametrize("family", TEMPLATES)
def test_arguments_stream(family):
    parser = parser_of(family)
    assert parser.push(written(family, ("f", {"s": "Paris"})).partition("ris")[0]) == [
        CallStart(0, "f"),
        CallArguments(0, '{"s": "Pa'),
    ]


def test_text_is_held_only_while_it_may_be_markup():
    parser = parser_of("xml", thinking=True)
    steps = [
        ("Hm\n</th", [Reasoning("Hm")]),
        ("ink>\n\na <tool", [Content("a")]),
        ("box> <tool_call>\n", [Content(" <toolbox>")]),
        ("is a tag", [Content(" <tool_call>\nis a tag")]),
    ]
    assert [(piece, parser.push(piece)) for piece, _ in steps] == steps


@pytest.mark.parametrize(
    ("family", "thinking", "reply", "expected"),
    [
        ("hermes", True, "<think>\nHm.\n</think>\n\n  Yes.\n", Reply("Hm.", "  Yes.\n")),
        ("hermes", True, "\nYes, <think> it.", Reply("", "\nYes, <think> it.")),
        ("hermes", True, "<think>\n\n</think>\n\nYes.", Reply("", "Yes.")),
        ("hermes", True, "<think>\nHm, </thi", Reply("Hm, </thi")),
        ("hermes", False, "Yes.</think>", Reply("", "Yes.</think>")),
        ("xml", True, "Hm.\n</think>\n\nYes.</think>", Reply("Hm.", "Yes.</think>")),
        ("xml", True, "<think>\nHm.</think>Yes.", Reply("Hm.", "Yes.")),
        ("xml", False, "Yes.", Reply("", "Yes.")),
        ("granite", True, "<think>Hm.</think>Yes.", Reply("Hm.", "Yes.")),
        ("llama", True, "<think>Hm.</think>Yes.", Reply("", "<think>Hm.</think>Yes.")),
        ("mistral", True, "[THINK]Hm, </think>[/THINK][1]", Reply("Hm, </think>", "[1]")),
        ("mistral-list", True, "[THINK]Hm.[/THINK]", Reply("", "[THINK]Hm.[/THINK]")),
        ("gemma", True, "<|channel>thought\n<channel|>Yes.", Reply("", "Yes.")),
        ("gemma", False, "\nYes.", Reply("", "\nYes.")),
        ("glm", False, "\n Yes.", Reply("", " Yes.")),
    ],
)
def test_reasoning(family, thinking, reply, expected):
    assert parse(family, reply, thinking=thinking) == expected


@pytest.mark.parametrize("family", THINKERS)
def test_each_familys_reasoning_before_an_answer_or_a_call(family):
    thoughts = thought(family, "Hm,\n\nso.")
    assert parse(family, thoughts + answered(family, "Yes."), thinking=True) == Reply("Hm,\n\nso.", "Yes.")
    assert parse(family, thoughts + written(family, F), thinking=True) == Reply("Hm,\n\nso.", "", (F,))


def harmony(*messages):
    """From headers and texts. In a header, # and ^ stand for the markers of the channel and of the type."""
    joined = "<|end|><|start|>assistant".join(f"{header}<|message|>{text}" for header, text in messages)
    return joined.replace("#", "<|channel|>").replace("^", "<|constrain|>")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (harmony(("#analysis", "A"), ("#analysis", "B"), ("#final", " C\n")), Reply("A\n\nB", " C\n")),
        (harmony(("#commentary", "A"), ("#final ^json", "{}")), Reply("", "A\n\n{}")),
        (harmony(("#commentary", "A"), (" to=functions.g#commentary json", "{}")), Reply("", "A", (G,))),
        (harmony(("#analysis to=functions.g code", " {} ")), Reply(calls=(G,))),
        (harmony(("#commentary to=functions.g^json", "{}"), ("#final", "A")), Reply("", "A", (G,))),
        (harmony(("#analysis to=python", "1 + 1"), ("#final", "2")), Reply("", "2", (("python", "1 + 1"),))),
        (harmony(("#analysis", "A")) + "<|end|>No header.", Reply("A", "No header.")),
        ("#final, to=me", Reply("", "#final, to=me")),
        ("<|channel|>final is a word", Reply("", "<|channel|>final is a word")),
    ],
)
def test_harmonys_messages(reply, expected):
    assert parse("harmony", reply) == expected


def test_harmony_shows_no_header():
    reply = harmony(("#analysis", "A"), ("#commentary to=functions.g ^json", "{}"))
    assert parse("harmony", reply, tools=[]) == Reply("A", "{}")
    for end in range(reply.index("<|start|>"), reply.index("{")):
        assert parse("harmony", reply[:end], truncated=True) == Reply("A")


@pytest.mark.parametrize("words", ["<think>", "</think>", "<|im_start|>assistant\n<think>"])
def test_a_user_cannot_open_or_close_the_reasoning(words):
    text = text_of("hermes")
    ids = text.encode_chat([{"role": "user", "content": words}], {})
    assert read(text.dialect.parser(ids), ["Yes."]) == Reply("", "Yes.")
    assert read(text.dialect.parser(ids), ["<think>Hm.</think>Yes."]) == Reply("Hm.", "Yes.")


def test_a_call_within_reasoning_counts_only_if_the_reply_ends_there():
    thought = "Hm.\n" + written("xml", F)
    assert parse("xml", f"{thought}\n</think>\n\nNo.", thinking=True) == Reply(thought, "No.")
    assert parse("xml", thought, thinking=True, truncated=True) == Reply(thought)
    assert parse("xml", thought, thinking=True) == Reply("Hm.", "", (F,))


@pytest.mark.parametrize(
    ("family", "reply", "content", "calls"),
    [
        ("hermes", 'A.\n<tool_call>{"name":"g"}</tool_call>\nB.', "A.\nB.", [G]),
        ("hermes", '<tool_call>{"arguments": {"s": "a", "n": 1}, "name": "f"}</tool_call>\n', "", [F]),
        ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"s\": \"a\", \"n\": 1}"}</tool_call>', "", [F]),
        ("hermes", '<tool_call>{"name": "g", "arguments": null}', "", [G]),
        ("hermes", '<tool_call>{"name": "g", "arguments": {}, "id": "7"}{"name": "g"}</tool_call>', "", [G, G]),
        ("hermes", '<tool_call>{"name": "g", "arguments": {}\n</tool_call>', "", [G]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a\n\tb"}}</tool_call>', "", [("f", {"s": "a\n\tb"})]),
        ("hermes", '<tool_call><tool_call>{"name": "unknown"}</tool_call>', "<tool_call>", [("unknown", {})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>', "", [("f", '{"n": NaN}')]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1</tool_call>A.', "A.", [("f", '{"n": 1')]),
        ("granite", '<tool_call> [{"arguments": {}, "name": "g"}] A.', " A.", [G]),
        ("granite", '<|tool_call|>{"name": "g", "arguments": {}}', "", [G]),
        ("llama", 'A. <|python_tag|>{"name": "g", "parameters": {}}', "A.", [G]),
        ("llama", '\n{\n "type": "function",\n "name": "g",\n "arguments": {}\n}', "", [G]),
        ("xml", "A.\n\n<function=g>\n</function>\n</tool_call>", "A.", [G]),
        ("xml", "<tool_call><function=f><parameter=s>a</parameter><parameter=n>1</parameter></function>", "", [F]),
        ("xml", "<tool_call>\n<function=f>\n<parameter=s>\na\n<parameter=n>\n1\n</function>\n</tool_call>", "", [F]),
        ("xml", "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</tool_call>", "", [("f", {"n": 1})]),
        ("mistral", 'A.[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]f{"s": "a", "n": 1}', "A.", [G, F]),
        ("mistral", '[TOOL_CALLS][{"name": "g", "arguments": {}}]\n\nA.', "A.", [G]),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"n": x} A.', " A.", [("f", '{"n": x}')]),
        ("phi", '<|tool_call|>{"name": "g"}, {"name": "g"}<|/tool_call|>', "", [G, G]),
        ("glm", "<tool_call>g</tool_call>A.", "A.", [G]),
        (
            "glm",
            "<tool_call>f<arg_key>s</arg_key><arg_value></arg_value>.</arg_value></tool_call>",
            "",
            [("f", {"s": "</arg_value>."})],
        ),
        ("glm", "<tool_call>f<arg_key>s</arg_key>a", "a", [("f", "{")]),
        ("minimax", 'A.\n<minimax:tool_call><invoke name="g"></invoke>B.', "A.B.", [G]),
        ("gemma", '<|tool_call>call:f{ s: "a", "n": 1, }', "", [F]),
        ("gemma", "<|tool_call>call:f{o:{a b:None}}<tool_call|>", "", [("f", {"o": {"a b": None}})]),
        ("gemma", "<|tool_call>call:f{s:a b}<tool_call|>A.", "A.", [("f", '{"s": ab}')]),
        ("olmo", "<function_calls>\ng(), f(s = 'a', n=1,)\n</function_calls>", "", [G, F]),
        ("olmo", "<function_calls>f(1)</function_calls>A.", "A.", [("f", '{"1")')]),
        ("olmo", "<function_calls>f(s=a)\ng()</function_calls>", "", [("f", '{"s": a}'), G]),
    ],
)
def test_calls_that_stray_from_the_format(family, reply, content, calls):
    assert parse(family, reply) == Reply("", content, tuple(calls))


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("hermes", "End with <tool_call>"),
        ("hermes", "<tool_call>no JSON</tool_call>"),
        ("hermes", '<tool_call>{"name": "f", "s": "a"}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("granite", "<|tool_call|>[]"),
        ("llama", '{"name": "f"}'),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", 'Write {"name": "g", "parameters": {}}'),
        ("llama", "<|python_tag|>print(1)"),
        ("xml", "<function=main></function>"),
        ("xml", "Write <function=f> first."),
        ("mistral", "[TOOL_CALLS] starts a call"),
        ("mistral", "[TOOL_CALLS]main{}"),
        ("phi", '[{"name": "g", "arguments": {}}]'),
        ("glm", "<tool_call>f is a tool"),
        ("minimax", '<minimax:tool_call> holds <invoke name="f">'),
        ("gemma", "<|tool_call>call: me"),
        ("olmo", "<function_calls> holds them</function_calls>"),
    ],
)
def test_what_only_looks_like_a_call_is_content(family, reply):
    assert parse(family, reply) == Reply(content=reply)


def test_a_string_in_a_json_answer_is_no_call():
    reply = json.dumps({"s": "<tool_call><function=g></function></tool_call>"})
    assert parse("xml", reply, json_answer=True) == Reply(content=reply)
    assert parse("xml", written("xml", F, G), json_answer=True) == Reply(calls=(F, G))


@pytest.mark.parametrize("family", MARKERS)
def test_a_json_answer_may_hold_each_familys_markers(family):
    reply = json.dumps([written(family, G), *MARKERS[family].split()])
    assert parse(family, answered(family, reply), json_answer=True) == Reply(content=reply)
    assert parse(family, written(family, F), json_answer=True) == Reply(calls=(F,))


@pytest.mark.parametrize("source", [r"""'a"\'\\\n\x41\u00e9'""", "(1, [True, None], {'a': -2.5e-07},)", "'é\t🙂'"])
def test_olmos_values_may_be_pythons(source):
    expected = json.loads(json.dumps(ast.literal_eval(source)))
    assert parse("olmo", f"<function_calls>f(o={source})") == Reply(calls=(("f", {"o": expected}),))


def test_values_nest_deeper_than_the_stack():
    parser = parser_of("gemma")
    read(parser, ["<|tool_call>call:f{o:" + "[" * 5000 + "]" * 5000 + "}<tool_call|>"])
    assert (parser.calls, parser.cut_off) == (1, False)


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, "  x\n", "  x\n"),
        ({"type": "string"}, "\n\nx\n\n", "\n\nx\n\n"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"1"', '"1"'),
        (
            {"type": "string"},
            "a</parameter> b\n<parameter=z>\n</function>c",
            "a</parameter> b\n<parameter=z>\n</function>c",
        ),
        ({"type": "string", "anyOf": [{"minLength": 1}, {"format": "date"}]}, "12", "12"),
        ({"type": "integer"}, " 12345678901234567890 ", 12345678901234567890),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, r'["\"</parameter></function>\\"]', ['"</parameter></function>\\']),
        ({"type": "array"}, '["open', '["open'),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "012", "012"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/a~1b"}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({"type": {"not": "valid"}, "anyOf": 3, "enum": 4, "$ref": 5}, "x", "x"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_xml_values_get_the_type_of_their_schema(schema, raw, value):
    definitions = {"a/b": {"type": "string"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "number"}]}}
    tools = [tool("f", object_of(x=schema) | {"$defs": definitions})]
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{raw}\n</parameter>\n</function>\n</tool_call>"
    assert repr(parse("xml", reply, tools=tools)) == repr(Reply(calls=(("f", {"x": value}),)))
