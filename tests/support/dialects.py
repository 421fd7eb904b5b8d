"""A small chat template for each format of calls, with the habits of its family's, and a reply as a client sees it."""

import functools
import json
from typing import NamedTuple

from tokenizers import AddedToken

from nybble.text import Text
from nybble.text.replies import CallArguments, CallStart, Content, Reasoning
from support.tokenizer_folders import tokenizer_of, with_markers

_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_CLOSED = "{{ '<think>\n\n</think>\n\n' }}"

TEMPLATES = {
    # It leaves it to the model to open its reasoning, and takes no null content.
    "hermes": _TOOLS
    + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    + _THOUGHT
    + "{{ '' + m.content }}{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}<tool_call>\n"
    + '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    + "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    + "{% if enable_thinking is false %}"
    + _CLOSED
    + "{% endif %}",
    # It opens the reasoning, prints values as Python does, and refuses a late system message.
    "xml": _TOOLS
    + "{% for m in messages %}"
    + "{{ raise_exception('bad role') if m.role == 'developer' or (m.role == 'system' and not loop.first) }}"
    + "<|im_start|>{{ m.role }}\n"
    + _THOUGHT
    + "{{ m.content }}{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}"
    + "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    + "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
    + "{% endfor %}</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    + "{% if enable_thinking is false %}"
    + _CLOSED
    + "{% else %}{{ '<think>\n' }}{% endif %}",
    # It takes one call in a turn, and drops the content beside it.
    "llama": _TOOLS
    + "{% for m in messages %}<|start_header_id|>{{ m.role }}\n{% if 'tool_calls' in m %}"
    + "{{ raise_exception('one call') if m.tool_calls | length != 1 }}{% set f = m.tool_calls[0].function %}"
    + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    + "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}<|start_header_id|>assistant{{ '\n' }}",
    # It ignores calls, and can be asked to reason.
    "granite": _TOOLS
    + "{{ 'Call with <|tool_call|>.' if tools }}{{ 'Use <think></think>.' if thinking }}"
    + "{% for m in messages %}<|start_of_role|>{{ m.role }}\n{{ '' + m.content }}<|im_end|>\n{% endfor %}"
    + "<|start_of_role|>assistant{{ '\n' }}",
}
QUESTION = [{"role": "user", "content": "Why?"}]


@functools.cache
def text_of(template, kind="byte-level"):
    """For a name in `TEMPLATES`, or a template's source."""
    tokenizer = with_markers(tokenizer_of(kind))
    more = ["<|start_header_id|>", "<|python_tag|>", "<|start_of_role|>", "<|tool_call|>"]
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in more])
    return Text(tokenizer, {"eos_token": "</s>"}, {"default": TEMPLATES.get(template, template)})


@functools.cache
def prompt_of(text, thinking=False):
    return text.encode_chat(QUESTION, {"enable_thinking": thinking})


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "description": "Helps.", "parameters": parameters, **more}}


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def written(family, *calls):
    """Calls, each a name and arguments, as the family's models write them."""
    if family == "granite":
        return "<|tool_call|>" + json.dumps([{"name": n, "arguments": a} for n, a in calls], ensure_ascii=False)
    if family == "llama":
        return "; ".join(json.dumps({"name": n, "parameters": a}, ensure_ascii=False) for n, a in calls)
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": n, "arguments": a}} for n, a in calls],
    }
    return text_of(family).render([turn], {}).removeprefix("<|im_start|>assistant\n").rpartition("<|im_end|>")[0]


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple = ()  # of a name and arguments, which are decoded unless the call is broken
    cut_off: bool = False


def events_of(parser, pieces, truncated=False):
    return [event for piece in pieces for event in parser.push(piece)] + parser.finish(truncated=truncated)


def read(parser, pieces, truncated=False):
    texts, calls, in_call = {Reasoning: "", Content: ""}, [], False
    for event in events_of(parser, pieces, truncated):
        if isinstance(event, CallStart):
            assert event.index == len(calls)
            calls.append([event.name, ""])
        elif isinstance(event, CallArguments):
            assert in_call
            assert event.index == len(calls) - 1
            calls[-1][1] += event.text
        else:
            texts[type(event)] += event.text
        assert isinstance(event, CallStart) or event.text
        in_call = isinstance(event, CallStart | CallArguments)
    assert parser.calls == len(calls)
    calls = tuple((name, text if i in parser.broken else json.loads(text)) for i, (name, text) in enumerate(calls))
    return Reply(texts[Reasoning], texts[Content], calls, parser.cut_off)
