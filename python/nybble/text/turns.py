"""The markers that end a model's turn, which only its chat template tells apart from those that do not."""

HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
"""The markers of gpt-oss's messages. One reply has several messages, so the model writes these too."""

_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "[e~[")
_HARMONY_ENDS = ("<|return|>", "<|call|>")
_GLM_ENDS = ("<|user|>", "<|observation|>")  # it has no marker for the end, and so starts the next turn


def is_harmony(templates: str) -> bool:
    return all(marker in templates for marker in ("<|start|>", "<|channel|>", "<|message|>"))


def ends_of_turn(templates: str) -> list[str]:
    """Configs often name only the token that ends a document."""
    if is_harmony(templates):
        return [*_HARMONY_ENDS]
    return [marker for marker in (*_ENDS, *(_GLM_ENDS if "[gMASK]" in templates else ())) if marker in templates]
