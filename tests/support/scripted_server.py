"""`nybble serve`, with a model that says what the last script in its prompt tells it to.

The first argument is a folder through which a test talks to the process: the last prompt is written there, a script
can wait for a file, and SIGUSR1 asks for a count of what both of its processes still hold. If the folder has a list of
replies, the next requests get those instead, whatever the chat template is.
"""

import asyncio
import gc
import json
import mmap
import os
import re
import signal
import sys
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

from nybble.cli import main, options
from nybble.engine.requests import Request
from nybble.server.answer import Answer
from nybble.server.choice import Choice
from nybble.text.replies.reasoning import THINK
from support.scripted import dictate, is_idle
from support.servers import FAIL, FILLER, NO_THINKING, WAIT


def follow_scripts(model, folder, listed):
    texts = [model.detokenize([token]) for token in range(model._architecture.vocab_size)]
    end, filler, tokens_of = *model.tokenize(f"<|im_end|>{FILLER}"), {}

    def next_token(tokens):
        if (folder / "broken").exists():
            model._backend.fault = "the device has failed"
        if listed:
            return listed[len(tokens)] if len(tokens) < len(listed) else min(model._stop_tokens)
        text = "".join(map(texts.__getitem__, tokens))
        if not (found := re.match(r".*@([0-9a-f]*)@(?:.*<\|im_start\|>assistant\n)?(.*)", text, re.DOTALL)):
            return end
        script, said = bytes.fromhex(found[1]).decode(), found[2].removeprefix(NO_THINKING).replace(FILLER, "")
        if THINK.ending in said:
            script, said = script.partition("</think>")[2], said.partition(THINK.ending)[2]
        place = len(model.tokenize(said.replace("\ufffd", "?")))
        if place == script.find(WAIT) and not (folder / "go").exists():
            time.sleep(0.002)
            return filler
        if place == script.replace(WAIT, "").find(FAIL):
            return None
        if script not in tokens_of:
            tokens_of.clear()
            tokens_of[script] = model.tokenize(script.replace(WAIT, ""))
        return (tokens_of[script][place:] or [end])[0]

    return dictate(model, next_token)


def record_prompts(model, folder, listed):
    """It also puts the prompt and its reply into `listed`, if the folder has replies."""
    submit = model._engine.submit

    def recording(requests):
        (folder / "prompt.json").write_text(json.dumps(requests[-1].tokens.tolist()))
        if (path := folder / "replies.json").exists():
            reply, *later = json.loads(path.read_text())
            path.write_text(json.dumps(later))
            listed[:] = [*requests[-1].tokens.tolist(), *model._text.encode_bare(reply)]
        submit(requests)

    model._engine.submit = recording


def holdings():
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    held = {kind.__name__: n for kind, n in kinds.items() if issubclass(kind, Request | Choice | Answer)}
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return {"held": held, "objects": kinds.total(), "resident": resident}


def count_in_engine(model, steps, folder):
    idle = is_idle(model)
    steps.clear()
    (folder / "counting").write_text(json.dumps({"idle": idle, "engine": holdings()}))
    os.kill(int((folder / "http.pid").read_text()), signal.SIGUSR2)


def count_in_http(folder):
    counts = json.loads((folder / "counting").read_text()) | {"http": holdings(), "tasks": len(asyncio.all_tasks())}
    (folder / "counting").write_text(json.dumps(counts))
    (folder / "counting").rename(folder / "census.json")


def serve(folder, constants, *arguments):
    folder = Path(folder)
    for path, value in json.loads(constants).items():
        module, name = path.split(".")
        setattr(import_module(f"nybble.server.{module}"), name, value)
    load_model = options.load_model

    def load_scripted(*source, **settings):
        model = load_model(*source, **settings)
        steps = follow_scripts(model, folder, listed := [])
        record_prompts(model, folder, listed)
        signal.signal(signal.SIGUSR1, lambda *_: count_in_engine(model, steps, folder))
        signal.signal(signal.SIGUSR2, lambda *_: asyncio.get_running_loop().call_soon(count_in_http, folder))
        os.register_at_fork(after_in_child=lambda: (folder / "http.pid").write_text(str(os.getpid())))
        return model

    options.load_model = load_scripted
    main(arguments)


if __name__ == "__main__":
    serve(*sys.argv[1:])
