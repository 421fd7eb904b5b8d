"""Whatever a grammar allows is valid, and what models write is allowed."""

import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from random import Random

import jsonschema
import numpy as np
import pytest

from nybble.checkpoint import Checkpoint
from nybble.checkpoint.gguf import Gguf
from nybble.text import Text
from nybble.text.detokenizer import Detokenizer
from nybble.text.gguf import read_text
from support.dialects import (
    FUZZED,
    MARKERS,
    TEMPLATES,
    THINKERS,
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
from support.errors import refused
from support.gguf_models import tokenizer_keys, write_gguf
from support.models import GRANITE, TINY, arrays_of, random_model
from support.tokenizer_folders import KINDS, tokenizer_of, with_markers

SIZE = 777  # which pads each vocabulary, and is no multiple of 32
STRING = {"type": "string"}
PLACE = object_of(["city"], city=STRING, days={"type": "integer", "minimum": 1, "maximum": 9})
TRIP = object_of(
    ["code", "unit", "note", "either", "to"],
    code={"type": "string", "pattern": "^[A-C]{2}[0-9]$"},
    unit={"enum": ["c", "1", None]},
    note={"type": ["string", "null"]},
    either={"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]},
    to={"$ref": "#/$defs/place"},
    flags={"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    then={"anyOf": [{"$ref": "#"}, {"type": "null"}]},
) | {"$defs": {"place": PLACE}}
SCHEMAS = {"weather": PLACE, "trip": TRIP, "now": object_of()}
STRICT = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
LOOSE = [tool(name, schema) for name, schema in SCHEMAS.items()]
ANSWER = object_of(["name"], name=STRING)
WEATHER, NOW = ("weather", {"city": " Nîmes 🙂\n<b>", "days": 2}), ("now", {})
SCRAPS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<function=", "null"),
    *("</function>", "\n</parameter>\n", "\n</parameter>\n", "</parameter>", "\n<parameter=days>", '{"name": "', "now"),
    *'""""}}],\n1',
]
OPENINGS = {"gemma": ["<|channel>thought"], "harmony": ["final", "commentary to=functions.", "<|start|>assistant"]}
OPENINGS |= {"minimax": ["</parameter>", "</invoke>", "<invoke name="]}
OPENINGS |= {"dsml": [barred(f"<{tag}>") for tag in ("|DSML|tool_calls", "/|DSML|parameter", "/|DSML|invoke")]}


class Run:
    """One reply under a grammar."""

    def __init__(self, text, grammar, size=SIZE):
        self.text, self.matcher, self.size, self.tokens = text, grammar.matcher(), size, []

    @functools.cached_property
    def bits(self):
        mask = np.full(-(-self.size // 32), -1, np.int32)
        self.matcher.fill(mask)
        return np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)

    def allowed(self):
        return np.flatnonzero(self.bits).tolist()

    def feed(self, tokens):
        for token in tokens:
            if not self.bits[token]:
                return False
            self.matcher.advance(token)
            self.tokens.append(token)
            del self.bits
        return True

    def pieces(self):
        detokenizer = Detokenizer(self.text, self.text.encode("a"))
        return [detokenizer.push(token) for token in self.tokens]


def stops_of(text):
    return {text.encode(name)[-1] for name in ("</s>", "<|im_end|>")}


def grammar_of(text, thinking=False, **request):
    return text.dialect.grammar(prompt_of(text, thinking), SIZE, stops_of(text), **request)


def allows(text, grammar, reply):
    return Run(text, grammar).feed([*text.encode(reply), max(stops_of(text))])


def random_replies(text, grammar, count, scraps=SCRAPS):
    """The pieces of replies from a model that writes markup and random tokens, and is glad to stop."""
    random, stops, encoded = Random(0), list(stops_of(text)), [text.encode(scrap) for scrap in scraps]
    for _ in range(count):
        run = Run(text, grammar)
        while not (run.bits[stops].all() and (run.bits.sum() == len(stops) or random.random() < 0.1)):
            assert len(run.tokens) < 5000, "".join(run.pieces())
            if random.random() < 0.7:
                run.feed(random.choice(encoded))
            else:
                run.feed([random.choice([token for token in run.allowed() if token not in stops])])
        yield run.pieces()


def random_parses(family, thinking, count=15, **request):
    text = text_of(family)
    own = [*MARKERS[family].split(), *OPENINGS.get(family, ()), *'})]"1'] if family in MARKERS else []
    scraps = [*own, "</think>", "</tool_call>", "<tool_call>", "<|tool_call|>", "null", "now"] if own else SCRAPS
    for pieces in random_replies(text, grammar_of(text, thinking, **request), count, scraps):
        parser = text.dialect.parser(prompt_of(text, thinking), request["tools"], json_answer="json_schema" in request)
        reply = read(parser, pieces)
        assert not parser.broken, "".join(pieces)
        yield reply


def check_arguments(replies):
    for reply in replies:
        for name, arguments in reply.calls:
            jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("schema", [TRIP, {"type": "object"}, {"type": "number"}], ids=["trip", "object", "number"])
def test_replies_follow_the_schema(kind, schema):
    text = text_of("hermes", kind)
    for pieces in random_replies(text, text.json_grammar(schema, prompt_of(text), SIZE, stops_of(text)), 8):
        jsonschema.validate(json.loads("".join(pieces)), schema)


def test_a_tokenizer_from_gguf(tmp_path):
    config, tokenizer = TINY["llama"] | {"num_hidden_layers": 1}, with_markers(tokenizer_of("byte-level"))
    keys = tokenizer_keys(tokenizer, "gpt-2", SIZE, TEMPLATES["xml"], eos=tokenizer.token_to_id("</s>"))
    path = write_gguf(tmp_path / "model.gguf", config, arrays_of(random_model(config)), keys=keys)
    text, stops = read_text(Gguf(path), SIZE)
    for pieces in random_replies(text, text.json_grammar(PLACE, prompt_of(text, True), SIZE, stops), 8):
        jsonschema.validate(json.loads("".join(pieces).partition("</think>")[2]), PLACE)


def test_a_real_tokenizer():
    text, size = Text.find(Checkpoint(GRANITE)), 49155
    grammar = text.dialect.grammar(prompt_of(text), size, {0}, tools=STRICT, tool_choice="required")
    run = Run(text, grammar, size)
    assert run.feed(text.encode(written("granite", WEATHER, NOW)))
    assert run.allowed() == [0]


@pytest.mark.parametrize(
    ("family", "thinking"), [(f, on) for f in FUZZED for on in (False, True) if on or f not in MARKERS]
)
class TestRandomReplies:
    def test_required(self, family, thinking):
        replies = list(random_parses(family, thinking, tools=STRICT, tool_choice="required"))
        check_arguments(replies)
        assert {reply.content for reply in replies} == {""}
        counts = {len(reply.calls) for reply in replies}
        assert (min(counts), max(counts) > 1) == (1, family != "harmony")  # whose calls end with a stop token

    def test_a_named_function(self, family, thinking):
        replies = list(random_parses(family, thinking, tools=LOOSE, tool_choice={"function": {"name": "weather"}}))
        check_arguments(replies)
        assert {tuple(name for name, _ in reply.calls) for reply in replies} == {("weather",)}

    def test_strict_tools(self, family, thinking):
        replies = list(random_parses(family, thinking, 30, tools=STRICT))
        check_arguments(replies)
        assert {bool(reply.calls) for reply in replies} == {False, True}

    def test_no_parallel_calls(self, family, thinking):
        assert {len(reply.calls) for reply in random_parses(family, thinking, 30, tools=LOOSE, parallel=False)} == {
            0,
            1,
        }

    def test_none(self, family, thinking):
        assert {reply.calls for reply in random_parses(family, thinking, tools=LOOSE, tool_choice="none")} == {()}

    def test_a_call_or_an_answer(self, family, thinking):
        replies = list(random_parses(family, thinking, 30, tools=STRICT, json_schema=PLACE))
        check_arguments(replies)
        assert {(bool(reply.calls), bool(reply.content)) for reply in replies} == {(False, True), (True, False)}
        for reply in replies:
            if reply.content:
                jsonschema.validate(json.loads(reply.content), PLACE)


@pytest.mark.parametrize("family", TEMPLATES)
def test_what_models_write_is_allowed(family):
    text = text_of(family)
    replies = {
        "one": written(family, WEATHER),
        "two": written(family, NOW, WEATHER),
        "wrong": written(family, ("weather", {"days": 10, "town": "x"})),
        "after prose": "Let me see.\n" + "<|python_tag|>" * (family == "llama") + written(family, NOW),
        "answer": answered(family, '{"name": "Ada"}'),
        "prose": answered(family, "a < b, <tool> {"),
    }
    two = {"two"}
    if family == "harmony":
        replies["after prose"] = f"<|channel|>commentary<|message|>So.<|end|><|start|>assistant{written(family, NOW)}"
        two = set()
        del replies["two"]

    def allowed(**request):
        grammar = grammar_of(text, **request)
        return {name for name, reply in replies.items() if allows(text, grammar, reply)}

    assert allowed(tools=STRICT, tool_choice="required") == {"one", *two}
    assert allowed(tools=STRICT, tool_choice="required", parallel=False, json_schema=ANSWER) == {"one"}
    assert allowed(tools=LOOSE, tool_choice={"function": {"name": "weather"}}) == {"one"}
    assert allowed(tools=STRICT) == replies.keys() - {"wrong"}
    assert allowed(tools=LOOSE, parallel=False) == replies.keys() - {"two"}
    assert allowed(tools=LOOSE, tool_choice="none") == {"answer", "prose"}
    assert allowed(tools=STRICT, json_schema=ANSWER) == {"one", *two, "answer"}
    assert allowed(tools=STRICT, json_schema=ANSWER, tool_choice="none") == {"answer"}


def test_a_free_reply_has_no_grammar():
    text = text_of("hermes")
    assert grammar_of(text) is grammar_of(text, tools=LOOSE) is None
    assert grammar_of(text, tool_choice="none", parallel=False) is None


@pytest.mark.parametrize(
    ("family", "thinking", "expected"),
    [
        ("hermes", True, {"none", "whole"}),
        ("hermes", False, {"none"}),
        ("xml", True, {"rest", "whole"}),
        ("xml", False, {"none"}),
        ("llama", True, {"none"}),
    ],
)
def test_reasoning_is_free(family, thinking, expected):
    text, rest = text_of(family), '\n{"a" <tool_call> é</b>\n</think>\n\n{}'
    grammar = grammar_of(text, thinking, json_schema={"type": "object"})
    replies = {"none": "{}", "rest": rest, "whole": f"<think>{rest}", "unclosed": "<think>Hm.", "prose": "</think>Yes."}
    assert {name for name, reply in replies.items() if allows(text, grammar, reply)} == expected


@pytest.mark.parametrize("family", THINKERS)
def test_each_familys_reasoning_is_free(family):
    text, thoughts = text_of(family), thought(family, '{"a" é\n')
    grammar = grammar_of(text, True, tools=STRICT, json_schema=ANSWER)
    assert allows(text, grammar, thoughts + answered(family, '{"name": "Ada"}'))
    assert allows(text, grammar, thoughts + written(family, WEATHER))
    assert not allows(text, grammar, thoughts + answered(family, "Ada"))
    assert not allows(text, grammar, thoughts.partition("é")[0])


def test_glm_may_break_the_line_after_reasoning_that_the_prompt_has_closed():
    text = text_of("glm")
    assert allows(text, grammar_of(text, tools=STRICT, tool_choice="required"), "\n" + written("glm", NOW))


def test_harmony_needs_no_header_after_a_prompt_that_is_no_chat():
    text = text_of("harmony")
    assert allows(text, text.json_grammar(ANSWER, text.encode("In JSON: "), SIZE, stops_of(text)), '{"name": "Ada"}')


def test_harmony_does_not_reason_again_once_its_reasoning_was_ended():
    text = text_of("harmony")
    ids = prompt_of(text) + text.encode_bare(text.dialect.end_of_reasoning)
    grammar = text.dialect.grammar(ids, SIZE, stops_of(text), tools=LOOSE)
    replies = ["final<|message|>Yes.", written("harmony", NOW).removeprefix("<|channel|>"), "analysis<|message|>Hm."]
    assert [allows(text, grammar, reply) for reply in replies] == [True, True, False]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"type": "array", "items": STRING, "minItems": 2, "maxItems": 3},
            ["[~a~,~~]", "[~~,~~,~~]"],
            ["[~a~]", "[~~,~~,~~,~~]", '["a","b"]'],
        ),
        ({"type": "array", "maxItems": 1}, ["[]", "[{a:[1,~b~]}]"], ["[1,2]"]),
        (
            object_of(["b"], b={"type": "null"}, A={"type": "boolean"}),
            ["{A:true,b:null}", "{b:null}"],
            ["{A:true}", "{,b:null}"],
        ),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, ["{}", "{a:1,b:2}"], ["{a:1.5}"]),
        ({"type": "string", "enum": ["a", "ab", None]}, ["~a~", "~ab~"], ["~b~", "null"]),
        ({"anyOf": [{"$ref": "#"}, {"const": 3}]}, ["{x:{x:3}}"], ["{x:4}"]),
        ({"type": "string", "maxLength": 1}, ['"a"'], ["~a~", '"ab"']),
        (object_of(["a: b"], **{"a: b": STRING}), ['{"a: b":~c~}'], ["{a: b:~c~}"]),
    ],
    ids=range(8),
)
def test_gemmas_notation_follows_the_schema(schema, good, bad):
    text = text_of("gemma")
    grammar = grammar_of(text, tools=[tool("f", object_of(["x"], x=schema), strict=True)], tool_choice="required")
    replies = {value: f"<|tool_call>call:f{{x:{value}}}<tool_call|>".replace("~", '<|"|>') for value in good + bad}
    assert [value for value, reply in replies.items() if allows(text, grammar, reply)] == good


@pytest.mark.parametrize("family", ["gemma", "olmo", "glm", "minimax", "dsml"])
def test_calls_that_are_no_json_work_with_schemas_at_the_limits(family):
    text, schema = text_of(family), wide(999) | {"$defs": chain(1400)["$defs"]}
    schema["properties"]["o"] = {"$ref": "#/$defs/d0"}
    grammar = grammar_of(text, tools=[tool("f", schema, strict=True)], tool_choice="required")
    assert allows(text, grammar, written(family, ("f", {"o": {}})))


def test_a_marker_that_is_spelled_out_ends_the_reasoning_too():
    text = text_of("xml")
    run = Run(text, grammar_of(text, True, json_schema={"const": 7}))
    assert run.feed([token for character in "Hm.</think>" for token in text.encode(character)])
    assert {text.decode([token]).strip("\n") for token in run.allowed()} == {"", "7"}


@pytest.mark.parametrize("schema", [PLACE, PLACE | {"x-guidance": {"whitespace_flexible": True}}])
def test_a_model_that_favours_whitespace_gets_to_the_end(schema):
    text = text_of("xml")
    grammar, reply = grammar_of(text, True, json_schema=schema), '</think>{"city":"a","days":1}'
    for at in {*range(8, len(reply) + 1)} - {17, 18}:  # not within the string
        for space in " \n\t\r":
            assert not Run(text, grammar).feed(text.encode(reply[:at] + space * 3))


def test_a_mask_has_a_bit_for_each_token():
    text = text_of("hermes")
    run = Run(text, grammar_of(text, json_schema=STRING))
    assert run.feed(text.encode('"'))
    assert set(text.encode("é<think>kiwi\\")) < set(run.allowed())
    spellings = {text.spelling(token) for token in run.allowed()}
    assert not spellings & {None, "</s>", "<|im_end|>", "<|im_start|>"}
    assert run.feed(text.encode('\\u00e9"'))
    assert run.allowed() == sorted(stops_of(text))


@pytest.mark.parametrize("stop", ["</s>", "<|im_end|>"])
@pytest.mark.parametrize("reply", ["12", "[]"])
def test_any_stop_token_ends_a_reply(stop, reply):
    text = text_of("hermes")
    run = Run(text, grammar_of(text, json_schema={}))
    assert run.feed(text.encode(reply + stop))
    assert run.allowed() == sorted(stops_of(text))


@pytest.mark.parametrize("wrong", ["x", "</s>"])
def test_a_failed_matcher_raises_and_leaves_its_grammar_whole(wrong):
    text = text_of("hermes")
    grammar = grammar_of(text, json_schema=PLACE)
    run = Run(text, grammar)
    with refused("cannot follow its grammar", RuntimeError):
        run.matcher.advance(*text.encode(wrong))
    with refused("cannot follow its grammar", RuntimeError):
        run.allowed()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda i: allows(text, grammar, f'{{"city": "{i}"}}'), range(16)))


def test_the_vocabulary_is_built_once():
    text = text_of("llama")
    assert text.vocabulary(SIZE, [1, 2]) is text.vocabulary(SIZE, {2, 1})
    with refused("no stop token"):
        text.json_grammar({}, [], SIZE, ())


def chain(length):
    links = {f"d{i}": object_of(next={"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": STRING}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else STRING


def wide(count, required=False):
    properties = {f"p{i}": STRING for i in range(count)}
    return object_of(properties if required else (), **properties)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strng"}, "enforced: Invalid type: strng$"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, "nothing can follow it"),
        ({"maximum": float("inf")}, "is not JSON"),
        ({"description": "a" * 1_000_000}, "limit is 1,000,000"),
        (nested(102), "more than 100 levels"),
        (chain(2001), "limit is 10,000"),
        (wide(1001), "1,001 optional properties"),
        (wide(10_001, required=True), "10,001 required properties"),
        ({"enum": [1, 1234567890123456789]}, "has 1234567890123456789, but the limit for integers"),
        (object_of(enum={"const": {"ids": [-(2**53) - 1]}}), "has -9007199254740993"),
        ({"type": "integer", "minimum": 10**400}, "cannot be enforced"),
        ({"name": "x", "description": "y", "schema": STRING}, "its key 'schema' is no part of a JSON schema"),
        ({"blue": {"type": "boolean"}}, "its key 'blue'"),
    ],
    ids=range(18),
)
def test_bad_schemas_are_refused(schema, message):
    text = text_of("hermes")
    with refused(message):
        grammar_of(text, json_schema=schema)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("key", ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"])
@pytest.mark.parametrize("bound", [2**53 - 1, 2**53, -(2**53) - 1, 10**18 - 1, 1234567890123456789, -(10**18), 1e18])
def test_a_large_bound_allows_nothing_beyond_it(kind, key, bound):
    text, schema = text_of("hermes"), object_of(const={"type": kind, key: bound})
    grammar, validator = grammar_of(text, json_schema=schema), jsonschema.Draft202012Validator(schema)
    for distance in (0, 1, -1, 2, -2, 20, -20, 10**6, -(10**6)):
        answer = {"const": int(bound) + distance}
        allowed, valid = allows(text, grammar, json.dumps(answer)), validator.is_valid(answer)
        assert allowed == valid if abs(distance) == 10**6 else allowed <= valid


@pytest.mark.parametrize(
    ("kind", "least", "most"),
    [("integer", -(2**63), 2**63 - 1), ("integer", 0, 2**64 - 1), ("number", -1.7976931348623157e308, 3.4e38)],
)
def test_the_bounds_of_a_machine_type(kind, least, most):
    text = text_of("hermes")
    grammar = grammar_of(text, json_schema={"type": kind, "minimum": least, "maximum": most})
    allowed = [allows(text, grammar, str(n)) for n in (7, 1234567890123456789, -7, 10**40)]
    assert allowed == [True, True, least < 0, False]


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("lower", ["minimum", "exclusiveMinimum"])
@pytest.mark.parametrize("upper", ["maximum", "exclusiveMaximum"])
def test_small_bounds_are_those_of_a_validator(kind, lower, upper):
    text, bounds = text_of("hermes"), [-3, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 3]
    for least, most in combinations(bounds, 2):
        validator = jsonschema.Draft202012Validator(schema := {"type": kind, lower: least, upper: most})
        if valid := list(filter(validator.is_valid, numbers := [*bounds, -1.1, -1e-3, 1e-3, 0.9, 1.1])):
            grammar = grammar_of(text, json_schema=schema)
            assert [number for number in numbers if allows(text, grammar, str(number))] == valid


def test_values_that_only_look_like_bounds_or_wrappers():
    text, value = text_of("hermes"), {"maximum": 2**53}
    assert allows(text, grammar_of(text, json_schema={"const": value, "default": 2**60 + 1}), json.dumps(value))
    assert allows(text, grammar_of(text, json_schema={"title": "Any", "$defs": {"unused": STRING}}), "[1]")


def test_schemas_at_the_limits_work_from_a_thread_with_a_small_stack():
    text, cases = text_of("hermes"), [(chain(1999), '{"next": {}}'), (nested(99), "[[]]"), (wide(1000), '{"p999": ""}')]
    usual = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert all(pool.map(lambda case: allows(text, grammar_of(text, json_schema=case[0]), case[1]), cases))
    finally:
        assert threading.stack_size(usual) == 1 << 20


@pytest.mark.parametrize("family", TEMPLATES)
def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(family):
    text, schema = text_of(family), object_of(tags={"type": "array", "uniqueItems": True})
    grammar = grammar_of(text, tools=[tool("tag", schema)], tool_choice="required")
    assert allows(text, grammar, written(family, ("tag", {"tags": [1]})))
    with refused("strict tool 'tag' .*uniqueItems"):
        grammar_of(text, tools=[tool("tag", schema, strict=True)])


@pytest.mark.parametrize("family", ["xml", "glm", "minimax", "olmo"])
def test_a_strict_tool_that_is_no_list_of_properties_is_refused(family):
    with refused("strict tool 'f' has 'anyOf'"):
        grammar_of(text_of(family), tools=[tool("f", {"anyOf": [PLACE, ANSWER]}, strict=True)])


@pytest.mark.parametrize(
    ("tools", "choice", "message"),
    [
        ([], "required", "there are no tools"),
        (LOOSE, "any", "tool_choice is 'any'"),
        (LOOSE, {"function": {"name": "other"}}, "names 'other'"),
        ([tool("f"), tool("f")], "auto", r"tools\[1\] is named 'f'"),
        ([tool('f">')], "auto", "letters, digits"),
        ([{"type": "web_search"}], "auto", "must have a function"),
        ([tool("f", STRING)], "auto", "that of an object"),
        ([tool(f"f{i}") for i in range(1025)], "auto", "limit is 1,024"),
    ],
    ids=range(8),
)
def test_bad_tools_are_refused(tools, choice, message):
    with refused(message):
        grammar_of(text_of("hermes"), tools=tools, tool_choice=choice)


@pytest.mark.parametrize("family", ["hermes", "xml", "llama", "granite", "gemma"])
def test_as_many_tools_as_the_limit(family):
    text, tools = text_of(family), [tool(f"f{i}", PLACE, strict=True) for i in range(1024)]
    assert allows(text, grammar_of(text, tools=tools), written(family, ("f1023", WEATHER[1])))
