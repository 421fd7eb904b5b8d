"""Running `nybble` within a test, and a small model for it."""

import sys

import pytest

from nybble.cli import main
from support.checkpoints import CHATML, write_model, write_tokenizer
from support.models import TINY, arrays_of, random_model

ENDLESS = CHATML.replace("<|im_end|>", "")
# A shell's background job would pass on an ignored SIGINT.
COMMAND = [
    sys.executable,
    "-c",
    "import signal, runpy; signal.signal(2, signal.default_int_handler); runpy.run_module('nybble')",
]


def write_chat_model(folder, template=ENDLESS, **config):
    """It has a token for each byte, and no stop token."""
    write_model(folder, TINY["llama"] | config, arrays_of(random_model(TINY["llama"])))
    return write_tokenizer(folder, chat_template=template)


def message(role, content):
    return {"role": role, "content": content}


def replies_to(model, turns, opening=(), **options):
    """What the Python API answers at each turn of a conversation."""
    messages, replies = list(opening), []
    for turn in turns:
        replies.append(model.generate([*messages, message("user", turn)], **options).text)
        messages += [message("user", turn), message("assistant", replies[-1])]
    return replies


def lines(texts):
    return "".join(f"{text}\n" for text in texts)


def run_command(capsys, *arguments):
    """The exit status, stdout and stderr."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    return ending.value.code, *capsys.readouterr()
