"""A model on a device, and text generation with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nybble._checks import integer, show
from nybble.checkpoint import Checkpoint, Source
from nybble.checkpoint.schemes import Schemes
from nybble.engine import arguments
from nybble.engine.context import Context
from nybble.engine.devices import Placement
from nybble.engine.sequence import Backend
from nybble.engine.sequence import Sequence as Caches
from nybble.engine.stream import Reply, Stream
from nybble.frameworks import Array, is_array
from nybble.layers import Architecture, Sampling
from nybble.loading.values import with_stored_head
from nybble.models import describe
from nybble.text import Text
from nybble.text.detokenizer import Detokenizer, StopFinder
from nybble.text.stops import find_stop_tokens
from nybble.weights import Weight

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Array
"""Text to continue as it is, messages for the chat template, or token ids."""

_DEFAULT_CAPACITY = 4096


class Model:
    """A language model's weights on one device, made by `nybble.load` or `Model.from_arrays`."""

    def __init__(
        self,
        architecture: Architecture,
        backend: Backend,
        text: Text | None = None,
        stop_tokens: Iterable[int] = (),
        low_bit_bytes: Mapping[str, int] | None = None,
    ) -> None:
        self._architecture = architecture
        self._backend = backend
        self._text = text
        self._stop_tokens = frozenset(stop_tokens)
        self._low_bit_bytes = low_bit_bytes or {}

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
        tokenizer: Source | None = None,
    ) -> "Model":
        """Make a model from tensors in memory.

        Args:
            config: The contents of config.json.
            arrays: bf16, fp16 or fp32 arrays of any framework, under the checkpoint's names, such as a state dict.
                Any matrix, or stack of experts, may be a `Weight`.
            device, quantize, keep, blocks: As for `nybble.load`.
            tokenizer: A hub id or a folder with tokenizer.json. Without one, the model works on token ids.
        """
        if not isinstance(arrays, Mapping):
            raise TypeError(f"arrays is a {type(arrays).__name__}, but must map tensor names to arrays")
        placement = Placement(device, blocks, quantize, keep)
        architecture = with_stored_head(describe(config, arrays), arrays)
        Schemes(config, "config")  # refuses schemes that change more than the weights
        checkpoint = None if tokenizer is None else Checkpoint(tokenizer)
        text = Text.find(checkpoint) if checkpoint else None
        if checkpoint and not text:
            raise ValueError(f"tokenizer is {checkpoint.name!r}, but that has no tokenizer.json")
        stop_tokens = find_stop_tokens(config, checkpoint, text, architecture.vocab_size)
        backend = placement.backend(architecture, arrays)
        return cls(architecture, backend, text, stop_tokens, placement.low_bit_bytes)

    def __repr__(self) -> str:
        return f"<nybble.Model with {len(self._architecture.layers)} layers on {self.device}>"

    @property
    def device(self) -> str:
        """Where the weights are: "cpu" or "cuda:N"."""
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

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Continue a prompt until a stop token, a stop string, `max_tokens` or the model's last position.

        Args:
            prompt: Text to continue as it is, a list of ``{"role", "content"}`` messages, or token ids.
            max_tokens: The most tokens to generate.
            temperature: 0 always takes the likeliest token.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Then among the fewest that together have this probability.
            repetition_penalty: Above 1, discourages tokens of the prompt and of the reply so far.
            seed: Makes sampling repeatable. By default each call draws its own.
            stop: A string, or several, that end the reply.
            template_options: Variables for the chat template, such as ``enable_thinking`` or ``tools``.
                ``continue_final_message`` leaves the last message open for the model to finish.
        """
        with self.stream(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop=stop,
            template_options=template_options,
        ) as stream:
            for _ in stream:
                pass
        return stream.reply

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> Stream:
        """Like `generate`, but returns once the prompt has been read, and gives the text piece by piece."""
        max_tokens = integer("max_tokens", max_tokens, 1)
        sampling = arguments.sampling(
            self._architecture.vocab_size, temperature, top_k, top_p, repetition_penalty, seed
        )
        if stops := arguments.stop_strings(stop):
            self._need_text("stop")
        ids = self.tokenize(prompt, template_options=template_options)
        count = self._room_for_reply([] if isinstance(prompt, str) and not prompt else ids, max_tokens)
        sequence = self._backend.sequence(len(ids) + count)
        sequence.append(ids, False)
        return self._continue(sequence, ids, count, sampling, stops)

    def _room_for_reply(self, ids: list[int], max_tokens: int) -> int:
        limit = self._architecture.max_positions
        if not ids:
            raise ValueError("prompt is empty, but must hold at least one token")
        if len(ids) >= limit:
            raise ValueError(
                f"prompt has {len(ids)} tokens, but must leave room for a reply within the model's {limit}"
            )
        return min(max_tokens, limit - len(ids))

    def _continue(
        self, sequence: Caches, ids: list[int], count: int, sampling: Sampling, stops: tuple[str, ...]
    ) -> Stream:
        """The reply of a sequence that has read `ids`."""
        tokens = sequence.decode(count, sampling, self._stop_tokens)
        return Stream(tokens, self._stop_tokens, Detokenizer(self._text, ids), StopFinder(stops))

    def _need_text(self, purpose: str) -> Text:
        if self._text is None:
            raise ValueError(f"{purpose} needs a tokenizer, but this model has none; use token ids")
        return self._text
