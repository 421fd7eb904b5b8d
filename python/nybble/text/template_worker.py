"""The process that renders chat templates, in the Jinja dialect that transformers defined.

`sandbox` runs this file as a script, so it imports nothing of nybble. It answers each marshalled request on its
standard input with one line of JSON, until the input ends.
"""

import json
import marshal
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """``{% generation %}`` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (declared by the base class)

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    jinja.filters["tojson"] = _to_json
    return jinja.from_string(source, {"raise_exception": _fail})


def _answer(source: str, variables: dict[str, Any], now: str, longest: int) -> dict[str, str]:
    pieces, length = [], 0
    try:
        for piece in _compile(source).generate({"strftime_now": datetime.fromisoformat(now).strftime, **variables}):
            if (length := length + len(piece)) > longest:
                return {"limit": "output"}
            pieces.append(piece)
    except MemoryError:
        raise
    except RecursionError:
        return {"limit": "depth"}
    except Exception as error:  # a template is a program, and may fail in any way
        return {"error": str(error)[:300]}
    return {"text": "".join(pieces)}


def _serve(memory: int, seconds: float) -> None:
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    memory = memory if inherited == resource.RLIM_INFINITY else min(memory, inherited)
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The timer's signal ends the process, even in the middle of a call into C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    try:
        while size := int.from_bytes(sys.stdin.buffer.read(8)):
            signal.setitimer(signal.ITIMER_PROF, seconds)
            print(json.dumps(_answer(*marshal.loads(sys.stdin.buffer.read(size)))), flush=True)
    except MemoryError:  # in the template, or for a request or an answer that is too large
        print('{"limit": "memory"}', flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), float(sys.argv[2]))
