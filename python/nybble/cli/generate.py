"""`nybble generate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nybble.cli import batch, options, piped, replies
from nybble.engine.conversation import thinking_options

_MAX_TOKENS = 256


@replies.with_flags
def generate(
    flags: replies.Flags,
    prompt: Annotated[str, Argument(help="What to ask the model. Piped text goes before it.", show_default=False)] = "",
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_tokens: Annotated[int | None, options.max_tokens_option(_MAX_TOKENS)] = None,
    batch_file: Annotated[
        Path | None, Option("--batch", dir_okay=False, help='Answer each line of this JSONL file: {"prompt": ...}.')
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", dir_okay=False, help="Add the batch's results here, to resume it later.")
    ] = None,
) -> None:
    """Answer one prompt, or a file of them."""
    if raw and (flags.system is not None or flags.think is not None):
        flag = "--system" if flags.system is not None else "--think" if flags.think else "--no-think"
        raise ValueError(f"{flag} needs the chat template, which --raw leaves out")
    if batch_file:
        if prompt:
            raise ValueError("there is both a prompt and --batch; choose one")
        return batch.run(flags, batch_file, output, raw, max_tokens, _MAX_TOKENS)
    if output:
        raise ValueError("--output takes the results of --batch; redirect a single reply with >")
    text = piped.text() + prompt if raw else "\n\n".join(filter(None, (piped.text().rstrip(), prompt)))
    if not text:
        raise ValueError("the prompt is empty, but must have some text; give it as an argument, or pipe it in")
    loaded = flags.load()
    loaded._check_size(text)
    settings = flags.settings(loaded, max_tokens, _MAX_TOKENS)
    opening = flags.opening()
    messages = [*opening, {"role": "user", "content": text}]
    ids = loaded.tokenize(text if raw else messages, template_options=thinking_options(loaded, opening, flags.think))
    return replies.print_reply(loaded.stream(ids, **settings))
