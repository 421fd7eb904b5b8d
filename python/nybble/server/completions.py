"""OpenAI's completions, with which evaluation harnesses also score prompts."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby, product
from typing import Annotated, ClassVar, cast

from msgspec import Meta

from nybble.engine.requests import Logprob
from nybble.server.bodies import Ranks, parsed
from nybble.server.choice import Choice, Delta
from nybble.server.chunks import ChoicesBody, ChunkedAnswer, finite
from nybble.server.errors import Json
from nybble.server.served import ServedModel
from nybble.text.detokenizer import Detokenizer

_MOST_CHOICES = 1024
_MOST_ECHOED = 1_000_000

_Prompt = str | list[int]


class _Body(ChoicesBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, object]] = {
        **ChoicesBody.unsupported,
        "add_special_tokens": True,
        "chat_template_kwargs": None,
        "suffix": None,
    }

    prompt: str | list[int | str | list[int]]
    max_tokens: Annotated[int, Meta(ge=0)] = 16
    echo: bool = False
    logprobs: Ranks | None = None

    def prompts(self) -> list[_Prompt]:
        if isinstance(self.prompt, str) or all(isinstance(token, int) for token in self.prompt):
            return [cast(_Prompt, self.prompt)]
        if (count := len(self.prompt) * self.n) > _MOST_CHOICES:
            raise ValueError(f"prompt and n ask for {count:,} replies, but the limit is {_MOST_CHOICES:,}")
        return cast(list[_Prompt], self.prompt)


def create(served: ServedModel, given: Json, tenant: str) -> "CompletionAnswer":
    body = parsed(_Body, given)
    ranks = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
    # The engine always draws a token. With max_tokens 0, the answer leaves it out.
    options = served.options(body, tenant, max_tokens=max(body.max_tokens, 1), **ranks)
    prompts = [served.prompt_ids(prompt) for prompt in body.prompts()]
    if body.echo and (echoed := sum(map(len, prompts)) * body.n * (1 + (body.logprobs or 0))) > _MOST_ECHOED:
        raise ValueError(f"echo, n and logprobs ask for {echoed:,} entries, but the limit is {_MOST_ECHOED:,}")
    choices = [served.completion(i, ids, body, options) for i, (ids, _) in enumerate(product(prompts, range(body.n)))]
    return CompletionAnswer(served, body, choices)


class CompletionAnswer(ChunkedAnswer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, served: ServedModel, body: _Body, choices: list[Choice]) -> None:
        super().__init__(served, body, choices)
        self._generates = body.max_tokens > 0
        self._lengths = [0] * len(choices)  # of each choice's tokens so far, as text
        self._detokenizers = [Detokenizer(self._text, choice.request.tokens) for choice in choices]
        firsts = zip(body.prompts(), choices[:: body.n], strict=True)
        self._echoes = [self._echo(prompt, choice) for prompt, choice in firsts] if body.echo else []

    def whole(self, deltas: list[Delta]) -> Json:
        choices = []
        for choice, own in groupby(deltas, lambda delta: delta.choice):
            pieces = [piece for delta in own for piece in delta.pieces]
            choices.append(self._choice(Delta(choice, 0, pieces, [], choice.finish)))
        return self._with_usage(choices)

    def events(self, delta: Delta) -> Iterator[bytes]:
        choice = self._choice(delta)
        if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
            yield self._chunk(choice)

    def _completion_tokens(self) -> int:
        return super()._completion_tokens() if self._generates else 0

    def _echo(self, prompt: _Prompt, choice: Choice) -> tuple[str, list[int]]:
        """The prompt's text, and where each token starts in it. Tokens that the tokenizer adds take no room."""
        detokenizer = Detokenizer(self._text, [])
        pieces = [detokenizer.push(token) for token in choice.request.tokens]
        text = prompt if isinstance(prompt, str) else "".join([*pieces, detokenizer.rest()])
        *starts, end = accumulate(map(len, pieces), initial=0)
        added = max(end - len(text), 0)
        return text, [max(start - added, 0) for start in starts]

    def _choice(self, delta: Delta) -> Json:
        index, request = delta.choice.index, delta.choice.request
        pieces = delta.pieces if self._generates else []
        tokens = request.reply_tokens(delta.start, delta.start + len(pieces))
        scores: list[Logprob | None] = [*request.logprobs[delta.start : delta.start + len(pieces)]]
        echo, offsets, own = "", list[int](), tokens
        if self._echoes and delta.pieces and not delta.start:
            echo, offsets = self._echoes[index // self._per_prompt]
            tokens, scores = [*request.tokens[: request.prompt_length], *tokens], request.prompt_logprobs + scores
        logprobs = None
        if request.options.logprobs is not None:
            logprobs = self._logprobs(tokens, scores, offsets + self._offsets(delta.choice, own, len(echo)))
        finish = delta.finish if self._generates else delta.finish and "length"
        return {"index": index, "text": "".join([echo, *pieces]), "logprobs": logprobs, "finish_reason": finish}

    def _offsets(self, choice: Choice, tokens: list[int], skipped: int) -> list[int]:
        """By each token's own text, since a piece may hold that of earlier ones, which began like a stop string."""
        texts = ("" if choice.shown.hides(token) else self._detokenizers[choice.index].push(token) for token in tokens)
        *starts, self._lengths[choice.index] = accumulate(
            map(len, texts), initial=self._lengths[choice.index] + skipped
        )
        return starts

    def _logprobs(self, tokens: list[int], scores: Sequence[Logprob | None], offsets: list[int]) -> Json:
        return {
            "tokens": [self._spelled(token)[0] for token in tokens],
            "token_logprobs": [score and finite(score.logprob) for score in scores],
            "top_logprobs": [score and self._top(score) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: Logprob) -> dict[str, float]:
        """The likeliest, and the token itself. Of two with the same text, the likelier counts."""
        top: dict[str, float] = {}
        for token, logprob in (*score.top.items(), (score.token, score.logprob)):
            top.setdefault(self._spelled(token)[0], finite(logprob))
        return top
