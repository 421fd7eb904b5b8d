"""A small chat template for each format of calls, with the habits of its family's, and a reply as a client sees it."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken

import nybble.text
from nybble.text import Text
from nybble.text.replies import CallArguments, CallStart, Content, Reasoning
from support.tokenizer_folders import tokenizer_of, with_markers

_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_CLOSED = "{{ '<think>\n\n</think>\n\n' }}"
# Users and answers must alternate, and ids have nine characters. It drops content beside calls, and the system message
# unless a user has the last word.
_MISTRAL = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'system' %}"
    "{{ raise_exception('late') if not loop.first }}{{ m.content if messages[-1].role == 'user' }}"
    "{% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
    "{{ raise_exception('id') if m.tool_call_id | length != 9 }}[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}"
    "[/TOOL_RESULTS]{% elif m.tool_calls %}CALLING</s>{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
_FINAL = "<|channel|>final<|message|>"


def barred(text):
    """With DeepSeek's wide bars."""
    return text.replace("|", "\uff5c")


def _deepseek(call):
    """It lists no tools, and fails on arguments that are no string."""
    return barred(
        "{% for m in messages %}{% if m.role == 'assistant' %}<|Assistant|>{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '<|tool▁calls▁begin|>' if loop.first }}<|tool▁call▁begin|>"
        + call
        + "<|tool▁call▁end|>{{ '<|tool▁calls▁end|>' if loop.last }}{% endfor %}<|end▁of▁sentence|>"
        "{% elif m.role == 'tool' %}<|tool▁output▁begin|>{{ m.content }}<|tool▁output▁end|>"
        "{% else %}{{ '<|User|>' if m.role == 'user' }}{{ m.content }}{% endif %}{% endfor %}"
        "<|Assistant|>{{ '<think>' if enable_thinking else '</think>' }}"
    )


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
    "mistral": "{# [THINK] #}"
    + _MISTRAL.replace(
        "CALLING",
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]"
        "{{ c.function.arguments | tojson }}{% endfor %}",
    ),
    "mistral-list": _MISTRAL.replace(
        "CALLING",
        "[TOOL_CALLS] [{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}"
        "{% endfor %}]",
    ),
    # Results stand within the model's turn, which then goes on. Content would come after them, and end it.
    "gemma": '{% macro v(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    + "{% for k, y in x | dictsort %}{{ k if k.isalpha() else v(k) }}:{{ v(y) }}"
    + "{{ ',' if not loop.last }}{% endfor %}}{% elif x is sequence %}[{% for y in x %}{{ v(y) }}"
    + "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
    + "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'tool' %}"
    + "<|tool_response>{{ m.content }}<tool_response|>{% else %}<|turn>{{ m.role + '\n' }}"
    + "{{ '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' if m.reasoning_content }}"
    + "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ v(c.function.arguments) }}<tool_call|>"
    + "{% endfor %}{{ m.content + '<turn|>' if m.content }}{% endif %}{% endfor %}"
    + "{{ '<|turn>model\n' if messages[-1].role != 'tool' }}"
    + "{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}",
    # Tools are a field of the system message, and it ignores calls.
    "phi": "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}"
    + "<|end|>{% endfor %}<|assistant|>",
    # So does this one. It has a role of its own for results, and only mentions the start of reasoning.
    "olmo": "{# <function_calls> #}{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    + "{{ '<functions>' + m.functions if m.functions }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    + "{{ '<think>' if enable_thinking is not false }}",
    # It shows the first call of a turn, and takes reasoning or content with it.
    "harmony": "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}{{ tools | tojson if tools }}"
    + "<|end|>{% for m in messages %}"
    + "{{ raise_exception('tags') if m.role == 'assistant' and '<|channel|>' in m.content }}"
    + "{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}"
    + "{{ '<|start|>assistant<|channel|>analysis<|message|>' + m.thinking + '<|end|>' if m.thinking }}"
    + "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    + "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.role }}"
    + "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    + "{{ '<|start|>assistant' if add_generation_prompt }}",
    # The model writes the line break after each marker.
    "glm": "[gMASK]{{ tools | tojson if tools }}{% for m in messages %}"
    + "{{ '<|observation|>' if m.role == 'tool' else '<|user|>' if m.role == 'user' else '<|' + m.role + '|>' }}"
    + "{{ '\n<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ '\n' + m.content if m.content }}"
    + "{% for c in m.tool_calls %}{{ '\n' }}<tool_call>{{ c.function.name }}\n"
    + "{% for k, v in c.function.arguments.items() %}<arg_key>{{ k }}</arg_key>\n"
    + "<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n{% endfor %}</tool_call>{% endfor %}{% endfor %}"
    + "<|assistant|>{{ '\n<think></think>' if enable_thinking is false }}",
    # The calls of a turn share their tags.
    "minimax": "{{ tools | tojson if tools }}{% for m in messages %}]~b]{{ m.role + '\n' }}"
    + _THOUGHT
    + "{{ m.content }}{{ '<minimax:tool_call>\n' if m.tool_calls }}{% for c in m.tool_calls %}"
    + '<invoke name="{{ c.function.name }}">\n{% for k, v in c.function.arguments.items() %}<parameter name="{{ k }}">'
    + "{{ v if v is string else v | tojson }}</parameter>\n{% endfor %}</invoke>\n{% endfor %}"
    + "{{ '</minimax:tool_call>' if m.tool_calls }}[e~[\n{% endfor %}]~b]ai\n"
    + "{{ '<think>\n' if enable_thinking is not false }}",
    "deepseek": _deepseek("{{ c.function.name }}<|tool▁sep|>{{ '' + c.function.arguments }}"),
    "deepseek-fenced": _deepseek(
        "function<|tool▁sep|>{{ c.function.name }}\n```json\n{{ '' + c.function.arguments }}\n```"
    ),
    # It names a call only in its id.
    "kimi": "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}<|im_middle|>"
    + "{{ '## Return of ' + m.tool_call_id + '\n' if m.role == 'tool' }}{{ m.content }}{% for c in m.tool_calls %}"
    + "{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
    + "{{ c.function.arguments | tojson }}<|tool_call_end|>{{ '<|tool_calls_section_end|>' if loop.last }}{% endfor %}"
    + "<|im_end|>{% endfor %}<|im_start|>assistant<|im_middle|>",
    # DeepSeek-V4's is nybble's own.
    "dsml": Path(nybble.text.__file__).with_name("deepseek_v4.jinja").read_text(encoding="utf-8"),
}
# For the slow tests of random replies. The two that are left out share their reader and grammar with "deepseek-fenced".
FUZZED = [family for family in TEMPLATES if family not in ("deepseek", "kimi")]
_OF_MISTRAL = "[INST] [/INST] [TOOL_CALLS] [CALL_ID] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]"
_OF_DEEPSEEK = barred(
    "<|end▁of▁sentence|> <|User|> <|Assistant|> <|tool▁calls▁begin|> <|tool▁calls▁end|> <|tool▁call▁begin|> "
    "<|tool▁call▁end|> <|tool▁sep|> <|tool▁output▁begin|> <|tool▁output▁end|>"
)
# The special tokens that a family has beyond those of all.
MARKERS = {
    "mistral": _OF_MISTRAL,
    "mistral-list": _OF_MISTRAL,
    "gemma": '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    "phi": "<|system|> <|user|> <|assistant|> <|end|> <|tool|> <|/tool|> <|/tool_call|>",
    "olmo": "<functions> <function_calls> </function_calls>",
    "harmony": "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
    "glm": "[gMASK] <|system|> <|user|> <|assistant|> <|observation|> <arg_key> </arg_key> <arg_value> </arg_value>",
    "minimax": "]~b] [e~[ <minimax:tool_call> </minimax:tool_call>",
    **dict.fromkeys(("deepseek", "deepseek-fenced"), _OF_DEEPSEEK),
    "kimi": "<|im_middle|> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
    "<|tool_call_argument_begin|> <|tool_call_end|>",
    "dsml": barred("<|begin▁of▁sentence|> <|end▁of▁sentence|> <|User|> <|Assistant|> |DSML|"),
}
THINKERS = (
    "mistral",
    "gemma",
    "olmo",
    "harmony",
    "glm",
    "minimax",
    "dsml",
)  # each in its own way, which `thought` knows
_AROUND_CALLS = {
    "mistral": ("", "</s>"),
    "mistral-list": ("", "</s>"),
    "gemma": ("<|turn>assistant\n", "<|turn>model"),
    **dict.fromkeys(("deepseek", "deepseek-fenced"), (barred("<|Assistant|>"), barred("<|end▁of▁sentence|>"))),
    "kimi": ("<|im_start|>assistant<|im_middle|>", "<|im_end|>"),
    "glm": ("[gMASK]<|assistant|>\n", "<|assistant|>"),
    "minimax": ("]~b]assistant\n", "[e~["),
    "dsml": (barred("<|begin▁of▁sentence|><|Assistant|><think></think>\n\n"), barred("<|end▁of▁sentence|>")),
}
QUESTION = [{"role": "user", "content": "Why?"}]


@functools.cache
def text_of(template, kind="byte-level"):
    """For a name in `TEMPLATES`, or a template's source."""
    tokenizer = with_markers(tokenizer_of(kind))
    more = ["<|start_header_id|>", "<|python_tag|>", "<|start_of_role|>", "<|tool_call|>"]
    more += MARKERS.get(template, "").split()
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
    if family == "phi":
        return f"{written('granite', *calls)}<|/tool_call|>"
    if family == "olmo":
        lines = [
            f"{n}({', '.join(f'{k}={json.dumps(v, ensure_ascii=False)}' for k, v in a.items())})" for n, a in calls
        ]
        return "<function_calls>" + "\n".join(lines) + "</function_calls>"
    if family == "harmony":
        header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
        return "<|end|><|start|>assistant".join(header.format(n) + json.dumps(a, ensure_ascii=False) for n, a in calls)
    entries = [{"id": "a1b2c3d4e", "function": {"name": n, "arguments": a}} for n, a in calls]
    for i, entry in enumerate(entries):
        if family == "kimi":
            entry["id"] = f"functions.{entry['function']['name']}:{i}"
        elif family.startswith("deepseek"):
            entry["function"]["arguments"] = json.dumps(entry["function"]["arguments"], ensure_ascii=False)
    turn = text_of(family).render([{"role": "assistant", "content": "", "tool_calls": entries}], {})
    before, after = _AROUND_CALLS.get(family, ("<|im_start|>assistant\n", "<|im_end|>"))
    return turn.removeprefix(before).rpartition(after)[0]


def answered(family, text):
    """An answer as the family's models write it."""
    return _FINAL + text if family == "harmony" else text


def thought(family, text):
    """Whole reasoning, as the family's models write it when their prompt allows it."""
    around = {
        "mistral": "[THINK]{}[/THINK]",
        "gemma": "<|channel>thought\n{}\n<channel|>",
        "olmo": "{}\n</think>\n\n",
        "minimax": "{}\n</think>\n\n",
        "dsml": "{}</think>",
        "harmony": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "glm": "\n<think>{}</think>\n",
    }
    return around[family].format(text)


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
