"""The model behind the server: from a request's fields to the engine's requests. This runs in worker threads."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

import msgspec

from nybble._checks import show
from nybble.engine.conversation import thinking_options
from nybble.engine.defaults import Defaults
from nybble.engine.loop import Engine
from nybble.engine.model import Model
from nybble.engine.options import Keywords, Options
from nybble.engine.requests import Request
from nybble.server.bodies import Body
from nybble.server.choice import Budget, Choice, Shown
from nybble.server.errors import ApiError, too_long
from nybble.server.remote import RemoteEngine

_SAMPLING = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass
class Chat:
    """A conversation in the form of OpenAI's chat completions, into which the other protocols are translated."""

    messages: Sequence[object]
    tools: Sequence[object] = ()
    tool_choice: object = "auto"
    parallel: bool = True
    schema: object = None
    think: bool | None = None
    effort: str | None = None
    budget: int | None = None  # of reasoning tokens
    variables: Mapping[str, Any] = field(default_factory=dict)


class ServedModel:
    def __init__(self, model: Model, name: str, defaults: Defaults, think: bool | None = None) -> None:
        """`think` applies to requests that do not say."""
        self.model, self.name = model, name
        self.engine: Engine | RemoteEngine = model._engine
        self.text, self.vocab_size = model._need_text("serving"), model._architecture.vocab_size
        self.context, self._longest_text = model._engine.context, model._engine.longest_text
        # Where the authors are silent, clients expect the temperature of the hosted APIs, and not greedy decoding.
        chosen = {} if "do_sample" in defaults.values else {"temperature": defaults.values.get("temperature", 1.0)}
        self.defaults = defaults.settings(chosen, self.context, None)
        self.think = think
        self._switches = [*thinking_options(model, [], think)]
        with suppress(ValueError):
            self._switches = self._switches or [*thinking_options(model, [], True)]
        self.must_think = False  # it always starts with reasoning, and its template has no switch
        with suppress(ValueError):
            ids = model.tokenize([{"role": "user", "content": "Why?"}])
            self.must_think = not self._switches and self.text.dialect.starts_reasoning(ids)

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"model is {show(name)}, but this server has only {self.name!r}"
            raise ApiError(404, message, code="model_not_found", param="model")

    def prepare_grammars(self) -> None:
        """Otherwise the first request with a schema does it."""
        if self.model._stop_tokens:
            self.text.vocabulary(self.vocab_size, self.model._stop_tokens)

    def options(self, body: Body, tenant: str, **own: Any) -> Options:
        """The model's defaults, with the body's fields and then `own` over them, unless they are None."""
        self.check_name(body.model)
        given = {name: getattr(body, name) for name in (*_SAMPLING, "stop")} | own
        keywords = {**self.defaults, **{name: value for name, value in given.items() if value is not None}}
        if body.top_k is not None:
            keywords["top_k"] = body.top_k if body.top_k > 0 else None
        if body.top_p == 0:  # which keeps only the likeliest
            keywords["temperature"], keywords["top_p"] = 0.0, 1.0
        stop = keywords["stop"]
        keywords["stop"] = [*filter(None, [stop] if isinstance(stop, str) else cast(Sequence[str], stop))]
        keywords["seed"] = None if body.seed is None else body.seed % 2**64
        keywords["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in body.logit_bias.items()}
        keywords["stop_tokens"] = [*body.stop_token_ids, *(() if body.ignore_eos else self.model._stop_tokens)]
        return replace(self.model._options(cast(Keywords, keywords)), cache_salt=f"{tenant}:{body.cache_salt}")

    def prompt_ids(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            self._check_size(len(prompt.encode()))
        return self.model.tokenize(prompt)

    def bare_ids(self, text: str) -> list[int]:
        """Without the tokens that the tokenizer adds to a prompt, such as BOS."""
        self._check_size(len(text.encode()))
        return self.text.encode_bare(text)

    def chat_ids(self, chat: Chat) -> list[int]:
        self._check_size(len(msgspec.json.encode((chat.messages, chat.tools, chat.variables))))
        think = chat.think if chat.think is not None else chat.effort != "none" if chat.effort else self.think
        if think is False and self.must_think:
            raise ValueError("thinking is turned off, but this model's chat template has no switch for that")
        variables: dict[str, Any] = {} if think is None else dict.fromkeys(self._switches, think)
        variables |= {"reasoning_effort": chat.effort} if chat.effort else {}
        return self.text.encode_chat(
            *self.text.dialect.prompt(chat.messages, chat.tools, variables | {**chat.variables})
        )

    def completion(self, index: int, ids: list[int], body: Body, options: Options) -> Choice:
        request = self._request(ids, options.with_seed_plus(index))
        return Choice(index, request, Shown(self.text, body.skip_special_tokens))

    def replies(self, chat: Chat, body: Body, options: Options, count: int = 1) -> list[Choice]:
        ids = self.chat_ids(chat)
        self._check_length(ids)
        options = self._constrained(options, chat, ids)
        choices, tools = [], () if chat.tool_choice == "none" else chat.tools
        for index in range(count):
            request = self._request(ids, options.with_seed_plus(index))
            parser = self.text.dialect.parser(ids, tools, json_answer=chat.schema is not None)
            shown = Shown(self.text, body.skip_special_tokens)
            choices.append(Choice(index, request, shown, parser, self._budget(chat, ids, request)))
        return choices

    def _constrained(self, options: Options, chat: Chat, ids: list[int]) -> Options:
        stops = self.model._stop_tokens
        grammar = self.text.dialect.grammar(
            ids,
            self.vocab_size,
            stops,
            tools=chat.tools,
            tool_choice=chat.tool_choice,
            parallel=chat.parallel,
            json_schema=chat.schema,
        )
        if grammar and options.stop_tokens != stops:
            raise ValueError("ignore_eos and stop_token_ids cannot be combined with a schema or with rules for calls")
        if chat.variables.get("continue_final_message") and chat.schema is not None:
            raise ValueError("the last message is to be continued, but a schema applies only to a whole reply")
        return replace(options, grammar=grammar)

    def _budget(self, chat: Chat, ids: list[int], request: Request) -> Budget | None:
        if chat.budget is None:
            return None
        ending = self.bare_ids(self.text.dialect.end_of_reasoning)
        if (left := request.limit - len(ids) - chat.budget - len(ending)) < 1:
            return None
        options = replace(self._constrained(request.options, chat, ids + ending), max_tokens=left)

        def resume(thoughts: list[int]) -> Request:
            self.engine.submit([answer := self._request(ids + thoughts + ending, options)])
            return answer

        return Budget(chat.budget, self.text.dialect.end_of_reasoning, resume)

    def _request(self, ids: list[int], options: Options) -> Request:
        """Clients ask for far more tokens than they expect, so `max_tokens` is only an upper bound."""
        self._check_length(ids)
        most = min(options.max_tokens or self.context, self.context - len(ids))
        return self.engine.request(ids, replace(options, max_tokens=most))

    def _check_length(self, ids: list[int]) -> None:
        if len(ids) >= self.context:
            raise too_long(len(ids), self.context - 1, "tokens")

    def _check_size(self, size: int) -> None:
        if size > self._longest_text:
            raise too_long(size, self._longest_text, "bytes")
