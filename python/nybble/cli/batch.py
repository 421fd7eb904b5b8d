"""`nybble generate --batch`: a JSONL file of prompts in, and one of results out."""

import json
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, cast

import nybble
from nybble._checks import one_line, show
from nybble.cli import replies
from nybble.cli.results import Results, fingerprint, identity
from nybble.cli.terminal import note
from nybble.engine.conversation import thinking_options
from nybble.engine.options import Keywords
from nybble.engine.progress import progress
from nybble.engine.requests import Request
from nybble.engine.stream import reply_of

_COPIED = ("id", "metadata")  # to the result, as they are
_KEYS = ("prompt", "messages", *_COPIED, *Keywords.__annotations__)


class _Job(NamedTuple):
    place: int  # among the records
    line: int
    record: dict[str, Any]
    fingerprint: str


def run(
    flags: replies.Flags, path: Path, output: Path | None, raw: bool, max_tokens: int | None, usual_max_tokens: int
) -> None:
    source = identity(flags.model)
    shared = [source, flags.quantize, flags.keep, flags.system, flags.think, flags.seed, flags.chosen, raw, max_tokens]
    records = enumerate(_read(path.expanduser()))
    jobs = [_Job(i, line, record, fingerprint(record, shared)) for i, (line, record) in records]
    with closing(Results(output and output.expanduser(), [job.fingerprint for job in jobs])) as results:
        if results.done:
            note(f"{len(results.done):,} of {len(jobs):,} results are there already")
        if left := [job for job in jobs if job.place not in results.done]:
            model = flags.load()
            failures = _answer(model, left, flags, flags.settings(model, max_tokens, usual_max_tokens), raw, results)
            if failures:
                raise ValueError(f"{failures:,} of the {len(jobs):,} prompts got no result")


def _answer(
    model: nybble.Model, jobs: list[_Job], flags: replies.Flags, settings: Keywords, raw: bool, results: Results
) -> int:
    """Returns the number that failed."""
    opening, written = flags.opening(), 0
    thinking = {} if raw else thinking_options(model, opening, flags.think)
    requests: dict[Request, _Job] = {}
    for job in jobs:
        try:
            requests[model._request(_prompt(job.record, opening, raw), _options(job, settings, thinking))] = job
        except (ValueError, TypeError, MemoryError) as error:
            note(f"nybble: line {job.line}: {one_line(error)}")

    has_bar = results.is_file or not sys.stdout.isatty()
    with progress("Generating", has_bar) as show_share, closing(model._as_completed(list(requests))) as completed:
        for done, request in enumerate(completed, 1):
            job = requests[request]
            if request.error:
                note(f"nybble: line {job.line}: {one_line(request.error)}")
            else:
                results.add(job.place, _result(job.record, reply_of(request, len(request.pieces), None)))
                written += 1
            show_share(done / len(requests))
    return len(jobs) - written


def _read(path: Path) -> list[tuple[int, dict[str, Any]]]:
    """The records and their lines' numbers. A fault in any is reported before the model is loaded."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it as UTF-8") from None
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records += [(number, _record(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {number} of {path} {error}") from None
    if not records:
        raise ValueError(f"{path} has no prompts")
    return records


def _record(line: str) -> dict[str, Any]:
    if line.lstrip().startswith("["):
        raise ValueError("starts a JSON array, but each line must be one object; jq -c '.[]' converts it")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not one JSON object: {error.msg}, at column {error.colno}") from None
    if not isinstance(record, dict):
        raise ValueError(f'is {show(record)}, but must be an object such as {{"prompt": "Why?"}}')
    record = {key: value for key, value in record.items() if value is not None}  # as a table's empty cells are saved
    if unknown := [key for key in record if key not in _KEYS]:
        raise ValueError(f"has the key {show(unknown[0])}, but may have only {', '.join(_KEYS)}")
    if ("prompt" in record) == ("messages" in record):
        raise ValueError("must have either prompt or messages")
    return record


def _prompt(record: Mapping[str, Any], opening: list[dict[str, str]], raw: bool) -> Any:
    prompt = record.get("prompt", record.get("messages"))
    if isinstance(prompt, str):
        return prompt if raw or not prompt else [*opening, {"role": "user", "content": prompt}]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) and prompt[0].get("role") != "system":
        return [*opening, *prompt]
    return prompt


def _options(job: _Job, settings: Keywords, thinking: Mapping[str, bool]) -> Keywords:
    """A record's own options win over the flags."""
    own = {key: value for key, value in job.record.items() if key in Keywords.__annotations__}
    # A table writes the integers of a column with gaps as floats.
    own |= {key: int(value) for key, value in own.items() if isinstance(value, float) and value.is_integer()}
    prompt = job.record.get("prompt")
    is_chat = not (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    if thinking and is_chat and isinstance(variables := own.get("template_options", {}), dict):
        own["template_options"] = {**thinking, **variables}
    if isinstance(bias := own.get("logit_bias"), dict):  # JSON's keys are strings
        own["logit_bias"] = {int(key) if key.isdecimal() else key: value for key, value in bias.items()}
    if own.get("top_k") == 0:  # as with --top-k
        own["top_k"] = None
    return cast(Keywords, {**settings, "seed": ((settings["seed"] or 0) + job.place) % 2**64, **own})


def _result(record: Mapping[str, Any], reply: nybble.Reply) -> dict[str, Any]:
    result = {key: record[key] for key in _COPIED if key in record}
    result |= {"text": reply.text, "finish_reason": reply.finish_reason}
    result |= {"prompt_tokens": reply.prompt_tokens, "tokens": reply.tokens}
    for name in ("logprobs", "prompt_logprobs"):
        if (entries := getattr(reply, name)) is not None:
            result[name] = [entry and entry._asdict() for entry in entries]
    return result
