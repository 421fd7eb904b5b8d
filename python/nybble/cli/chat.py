"""`nybble chat`."""

import re
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

import nybble
from nybble.cli import options, piped, replies
from nybble.cli.terminal import note
from nybble.engine.conversation import check_opening, fitted, thinking_options
from nybble.engine.options import Keywords

_MAX_TOKENS = 1024
_QUOTES = '"""'
_HELP = """\
/clear     Forget the conversation, but keep the system message
/bye       Leave, as Ctrl-D does
/help      Show this
Ctrl-C     End the reply, or discard the line
Up, Down   Earlier lines, which Ctrl-R searches
Alt-Enter  A new line. Pasted lines are one message too, and so are lines between two \"\"\""""


@replies.with_flags
def chat(
    flags: replies.Flags,
    max_tokens: Annotated[int | None, options.max_tokens_option(_MAX_TOKENS)] = None,
    history: Annotated[bool, Option(help="Save what you type, for the arrow keys in later chats.")] = True,
) -> None:
    """Hold a conversation.

    /help lists its commands and keys. Piped input is one turn a line.
    """
    if sys.stdin is None:
        raise ValueError("stdin is closed, but chat reads its turns from there")
    loaded = flags.load(prefix_cache=True)
    settings = flags.settings(loaded, max_tokens, _MAX_TOKENS)
    opening, typed = flags.opening(), sys.stdin.isatty()
    settings["template_options"] = thinking_options(loaded, opening, flags.think)
    check_opening(loaded, opening, settings["template_options"] or {})
    messages, unanswered = opening, 0
    for entry in _entries(typed, history):
        if entry in ("/bye", "/exit"):
            break
        if entry in ("/help", "/?"):
            note(_HELP)
        elif entry == "/clear":
            messages = opening
            note("The conversation is forgotten")
        elif typed and (command := re.fullmatch(r"(/[a-z]+)( .*)?", entry)):
            note(f"{command[1]} is no command; see /help. To send it as text, put it between two {_QUOTES}")
        else:
            try:
                messages = _turn(loaded, messages, _unquoted(entry) if typed else entry, settings, typed)
            except (ValueError, MemoryError) as error:  # a message that is too long should not cost the conversation
                note(f"nybble: {error}; that message is left out")
                unanswered += 1
            except KeyboardInterrupt:
                if not typed:
                    raise
                note("\nInterrupted before the reply; that message is left out")
    if unanswered and not typed:
        raise ValueError(f"{unanswered} of the piped lines got no reply")


def _entries(typed: bool, history: bool) -> Iterator[str]:
    if typed:
        from nybble.cli import editor  # prompt_toolkit is slow to import

        note("Type /help for the commands and keys")
    for entry in editor.entries(history, _QUOTES) if typed else piped.lines():
        if entry := entry.lstrip("\ufeff").strip():
            yield entry


def _unquoted(entry: str) -> str:
    quoted = re.fullmatch(f"{_QUOTES}(.+){_QUOTES}", entry, re.DOTALL)
    return quoted[1].strip("\n") if quoted else entry


def _turn(
    model: nybble.Model, earlier: list[dict[str, str]], text: str, settings: Keywords, typed: bool
) -> list[dict[str, str]]:
    """Print the reply to `text`, and return the messages that the next turn follows."""
    asked = [*earlier, {"role": "user", "content": text}]
    messages, max_tokens = fitted(model, asked, settings["max_tokens"], settings["template_options"] or {})
    stream = model.stream(messages, **(settings | {"max_tokens": max_tokens}))
    if dropped := (len(earlier) + 1 - len(messages)) // 2:
        note(f"The context is full, so the oldest {f'{dropped} turns are' if dropped > 1 else 'turn is'} forgotten")
    try:
        replies.print_reply(stream)
    except KeyboardInterrupt:
        stream.close()  # what has been shown stays in the conversation
        if not (typed and stream.reply.tokens):
            raise
    return [*messages, {"role": "assistant", "content": stream.reply.text}]
