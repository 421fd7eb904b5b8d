"""A model on a device, and text generation with it."""

import copy
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, NoReturn, Unpack

from nybble._checks import integer, show
from nybble.checkpoint import Checkpoint, Source
from nybble.checkpoint.schemes import Schemes
from nybble.engine import arguments
from nybble.engine.context import Context
from nybble.engine.devices import Placement
from nybble.engine.loop import Engine
from nybble.engine.options import Keywords, Options
from nybble.engine.progress import progress as progress_bar
from nybble.engine.requests import END, Request
from nybble.engine.sequence import Backend
from nybble.engine.stream import Reply, Stream, reply_of
from nybble.frameworks import Array, is_array
from nybble.loading.values import with_stored_head
from nybble.models import describe
from nybble.text import Text
from nybble.text.stops import find_stop_tokens
from nybble.weights import Weight

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Array
"""Text to continue as it is, messages for the chat template, or token ids."""

_DEFAULT_CAPACITY = 4096


class Model:
    """A language model's weights on one device, made by `nybble.load` or `Model.from_arrays`.

    Any number of threads and tasks may generate at once. Their requests share one batch.
    """

    def __init__(
        self,
        backend: Backend,
        text: Text | None = None,
        stop_tokens: Iterable[int] = (),
        placement: Placement | None = None,
        config: Mapping[str, Any] | None = None,
        prefix_cache: bool = False,
    ) -> None:
        self._architecture, self._backend = backend.architecture, backend
        self._text, self._stop_tokens = text, frozenset(stop_tokens)
        self._placement, self._config = placement, copy.deepcopy(config and dict(config))
        self._low_bit_bytes = placement.low_bit_bytes if placement else {}
        self._engine = Engine(backend, text, bool(prefix_cache), placement.speculate if placement else None)
        weakref.finalize(self, self._engine.settle).atexit = False  # so that the weights go with the model, at once

    @classmethod
    def from_arrays(
        cls,
        config: Mapping[str, Any],
        arrays: Mapping[str, Array | Weight],
        *,
        device: str = "auto",
        quantize: str | None = None,
        keep: str | None = None,
        blocks: int | None = None,
        prefix_cache: bool = False,
        cache_memory: int | None = None,
        speculate: str | None = "auto",
        tokenizer: Source | None = None,
    ) -> "Model":
        """Make a model from tensors in memory.

        Args:
            config: The contents of config.json.
            arrays: bf16, fp16 or fp32 arrays of any framework, under the checkpoint's names, such as a state dict.
                Any matrix, or stack of experts, may be a `Weight`.
            device, quantize, keep, blocks, prefix_cache, cache_memory, speculate: As for `nybble.load`.
            tokenizer: A hub id or a folder with tokenizer.json. Without one, the model works on token ids.
        """
        _check_mapping(arrays)
        placement = Placement(device, blocks, quantize, keep, cache_memory, speculate)
        architecture = with_stored_head(describe(config, arrays), arrays)
        Schemes(config, "config")  # refuses schemes that change more than the weights
        checkpoint = None if tokenizer is None else Checkpoint(tokenizer)
        text = Text.find(checkpoint) if checkpoint else None
        if checkpoint and not text:
            raise ValueError(f"tokenizer is {checkpoint.name!r}, but that has no tokenizer.json")
        stop_tokens = find_stop_tokens(config, checkpoint, text, architecture.vocab_size)
        backend = placement.backend(architecture, arrays)
        return cls(backend, text, stop_tokens, placement, config, prefix_cache)

    def __repr__(self) -> str:
        others = f", as rank 0 of {self._backend.ranks}" if self._backend.ranks > 1 else ""
        return f"<nybble.Model with {len(self._architecture.layers)} layers on {self.device}{others}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model cannot be pickled or copied; load one in each process, or share it among threads")

    @property
    def device(self) -> str:
        """Where the weights are, or with several ranks the first one's: "cpu" or "cuda:N"."""
        return self._backend.device

    @property
    def blocks(self) -> int | None:
        """The number of blocks in the megakernel's grid; None on the CPU, and for a model that decodes from graphs."""
        return self._backend.blocks

    @property
    def max_blocks(self) -> int | None:
        """The largest grid that is safe on this GPU; None where `blocks` is."""
        return self._backend.max_blocks

    def context(self, capacity: int | None = None) -> Context:
        """An empty context with room for `capacity` tokens: by default 4096, or the model's limit if that is lower."""
        limit = self._architecture.max_positions
        capacity = min(_DEFAULT_CAPACITY, limit) if capacity is None else integer("capacity", capacity, 1, limit)
        return Context(self._backend.sequence(capacity), capacity, self._architecture.vocab_size, self._stop_tokens)

    def tokenize(self, prompt: Prompt, *, template_options: Mapping[str, Any] | None = None) -> list[int]:
        """The token ids that `generate` would continue."""
        if not isinstance(template_options, Mapping | None):
            raise TypeError(f"template_options is {show(template_options)}, but must be a dict")
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            prompt = self._need_text("a chat prompt").encode_chat(prompt, template_options or {})
        elif template_options:
            raise ValueError("template_options is given, but only a list of messages goes through the chat template")
        elif isinstance(prompt, str):
            prompt = self._need_text("a text prompt").encode(prompt)
        elif isinstance(prompt, Mapping | bytes) or not (isinstance(prompt, Iterable) or is_array(prompt)):
            raise TypeError(f"prompt is {show(prompt)}, but must be a string, a list of messages or token ids")
        return arguments.token_ids("prompt", prompt, self._architecture.vocab_size)

    def detokenize(self, ids: Iterable[int] | Array) -> str:
        """The text of token ids, special tokens included."""
        return self._need_text("detokenize").decode(arguments.token_ids("ids", ids, self._architecture.vocab_size))

    def generate(self, prompt: Prompt, **options: Unpack[Keywords]) -> Reply:
        """Continue a prompt until a stop token, a stop string, `max_tokens` or the model's last position.

        Args:
            prompt: Text to continue as it is, a list of ``{"role", "content"}`` messages, or token ids.
            max_tokens: The most tokens to generate, by default 256.
            temperature: 0, the default, always takes the likeliest token.
            min_p: Sample among the tokens that are at least this likely, relative to the likeliest.
            top_k: And among this many of the likeliest.
            top_p: Then among the fewest that together have this probability.
            repetition_penalty: Above 1, discourages tokens of the prompt and of the reply so far.
            presence_penalty, frequency_penalty: Subtracted from the logits of the reply's tokens: once, and once for
                each occurrence.
            logit_bias: For some token ids, a number to add to their logits. Minus infinity bans a token.
            seed: Makes sampling repeatable. By default each call draws its own.
            stop: A string, or several, that end the reply.
            stop_tokens: The ids that end it, in place of the model's own. ``()`` means none.
            logprobs, prompt_logprobs: Report each token's log-probability, and so many of the likeliest in its place.
            json_schema: The reply, after any reasoning, is JSON that fits this schema.
            template_options: Variables for the chat template, such as ``enable_thinking`` or ``tools``.
                ``continue_final_message`` leaves the last message open for the model to finish.
        """
        with closing(self._as_completed([self._request(prompt, options)])) as completed:
            request = next(completed)
        if request.error:
            raise request.error
        return reply_of(request, len(request.pieces), None)

    def stream(self, prompt: Prompt, **options: Unpack[Keywords]) -> Stream:
        """Like `generate`, but returns at once, and gives the text piece by piece, to ``for`` or ``async for``."""
        request = self._request(prompt, options)
        stream = Stream(request)
        self._engine.submit([request])
        return stream

    def generate_batch(
        self, prompts: Iterable[Prompt] | Array, *, progress: bool = True, **options: Unpack[Keywords]
    ) -> list[Reply]:
        """A reply to each prompt, in order, with the options of `generate`. Prompt ``i`` has the seed ``seed + i``.

        A bad prompt raises before any is run. One that fails later gets the finish reason "error", and the others go
        on. If stderr is a terminal it shows a bar, unless `progress` is off.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts is {show(prompts)}, but must be a list of prompts")
        shared, requests = self._options(options), []
        for i, prompt in enumerate(prompts):
            try:
                requests.append(self._request(prompt, options, shared.with_seed_plus(i)))
            except (ValueError, TypeError, MemoryError) as error:
                error.args = (f"prompts[{i}]: {error}",)
                raise
        with progress_bar("Generating", progress) as show_share, closing(self._as_completed(requests)) as completed:
            for done, _ in enumerate(completed, 1):
                show_share(done / len(requests))
        return [reply_of(request, len(request.pieces), request.error) for request in requests]

    def update(self, arrays: Mapping[str, Array | Weight]) -> None:
        """Replace all weights, in place, with `arrays` such as `from_arrays` takes, and empty the prefix cache.

        It waits for the requests that came before it, and later ones wait for it. Contexts must then be reset.
        Names, shapes and formats are checked before anything changes. If `arrays` have no MTP head, the old one stays.
        """
        _check_mapping(arrays)
        if self._backend.ranks > 1:
            raise ValueError("a model with tensor_parallel cannot be updated; load it again")
        if not (self._placement and self._config):
            raise ValueError("a model from a GGUF file cannot be updated, since the file rearranges its tensors")
        values = self._placement.new_values(self._architecture, self._config, arrays)
        with self._engine.paused():
            self._placement.reload(self._backend, values)

    def _options(self, given: Keywords) -> Options:
        options = Options.checked(given, self._architecture.vocab_size, self._stop_tokens)
        if options.stop:
            self._need_text("stop")
        return options

    def _check_size(self, prompt: Prompt) -> None:
        """Before a prompt is tokenized."""
        if arguments.characters(prompt) > (limit := self._engine.longest_text):
            raise ValueError(
                f"prompt has more than {limit:,} characters, which cannot fit in {self._engine.context:,} tokens"
            )

    def _request(self, prompt: Prompt, given: Keywords, checked: Options | None = None) -> Request:
        options = checked or self._options(given)
        self._check_size(prompt)
        ids = self.tokenize(prompt, template_options=given.get("template_options"))
        if (schema := given.get("json_schema")) is not None:
            stops = self._stop_tokens or options.stop_tokens  # each set of them takes a vocabulary of its own
            grammar = self._need_text("json_schema").json_grammar(schema, ids, self._architecture.vocab_size, stops)
            options = replace(options, grammar=grammar, stop_tokens=options.stop_tokens | stops)
        return self._engine.request([] if isinstance(prompt, str) and not prompt else ids, options)

    def _as_completed(self, requests: Sequence[Request]) -> Generator[Request, None, None]:
        """Runs the requests, and gives each as it ends. Closing this cancels the rest."""
        ended = SimpleQueue[Request]()
        for request in requests:
            request.waiters[ended] = END
        try:
            self._engine.submit(requests)
            for _ in requests:
                yield ended.get()
        finally:
            for request in requests:
                request.cancel()

    def _need_text(self, purpose: str) -> Text:
        if self._text is None:
            raise ValueError(f"{purpose} needs a tokenizer, but this model has none; use token ids")
        return self._text


def _check_mapping(arrays: object) -> None:
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays is a {type(arrays).__name__}, but must map tensor names to arrays")
