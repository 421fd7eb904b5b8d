"""Splits a reply's text, as it streams, into reasoning, content and tool calls."""

from nybble.text.replies.dsml import Dsml
from nybble.text.replies.events import CallArguments, CallStart, Content, Event, Reasoning
from nybble.text.replies.format import Format
from nybble.text.replies.gemma import Gemma
from nybble.text.replies.glm import Glm
from nybble.text.replies.hermes import Hermes
from nybble.text.replies.json_list import Granite, Phi
from nybble.text.replies.llama import Llama
from nybble.text.replies.minimax import MiniMax
from nybble.text.replies.mistral import Mistral, MistralList
from nybble.text.replies.olmo import Olmo
from nybble.text.replies.parser import Parser
from nybble.text.replies.qwen_xml import QwenXml
from nybble.text.replies.sections import DeepSeek, FencedDeepSeek, Kimi

__all__ = ["CallArguments", "CallStart", "Content", "Event", "Parser", "Reasoning", "find_format"]

# The order counts: Hermes has the tags of those before it, and so have DeepSeek and MistralList.
_FORMATS = (
    QwenXml(),
    Granite(),
    Hermes(),
    Llama(),
    Glm(),
    MiniMax(),
    Dsml(),
    FencedDeepSeek(),
    DeepSeek(),
    Kimi(),
    Gemma(),
    Olmo(),
    Phi(),
    Mistral(),
    MistralList(),
)


def find_format(template: str) -> Format | None:
    """The format of calls that a chat template teaches or writes."""
    source = template.replace('\\"', '"')
    return next((known for known in _FORMATS if all(sign in source for sign in known.signs)), None)
