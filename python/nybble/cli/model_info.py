"""`nybble info MODEL`."""

from nybble._checks import one_line
from nybble.cli.terminal import write
from nybble.engine import memory
from nybble.engine.summary import Summary, decline_reason, obstacle_on_every_gpu, obstacles, summarize
from nybble.layers import Architecture, Attention, Experts


def model_info(source: str) -> None:
    """Ends with an error if no device of this machine can run the model."""
    summary = summarize(source)
    architecture = summary.architecture
    parameters, cached = memory.parameters(architecture), memory.cached_values(architecture)
    on_gpu = f"{'about ' if summary.estimated else ''}{_needs(summary.gpu_bytes, 2 * cached)}"
    limit, found = obstacle_on_every_gpu(summary), obstacles(summary)
    rows = {
        "Architecture": f"{summary.kind}, {_layers(architecture)}",
        "Parameters": f"{parameters:,}",
        "Formats": _formats(summary),
        "Context": f"{architecture.max_positions:,} tokens",
        "On a CPU": _needs(4 * parameters, 4 * cached),
        "On a GPU": f"will not run: {limit}" if limit else on_gpu,
        **({} if limit else {"Decodes": _path(decline_reason(summary))}),
        **{
            f"Here, {device}": f"will not run: {reason}" if reason else "the weights fit"
            for device, reason in found.items()
        },
    }
    for label, text in rows.items():
        write(f"{label:<14}{one_line(text)}")
    if all(found.values()):
        raise RuntimeError(f"{source} will not run on this machine")


def _path(reason: str) -> str:
    return f"from CUDA graphs, since {reason}" if reason else "in the megakernel"


def _needs(weights: int, cache: int) -> str:
    return f"{memory.size_text(weights)} of weights, and {memory.size_text(cache)} of cache for each token"


def _layers(architecture: Architecture) -> str:
    layers = architecture.layers
    text = f"{len(layers)} layers of width {architecture.hidden_size:,}"
    if recurrent := sum(not isinstance(layer.mixer, Attention) for layer in layers):
        text += f", {recurrent} of them DeltaNet"
    if mlp := next((layer.mlp for layer in layers if isinstance(layer.mlp, Experts)), None):
        text += f", {mlp.top_k} of {mlp.down.shape[0]} experts for each token"
    return text


def _formats(summary: Summary) -> str:
    total = summary.formats.total()
    shares = ", ".join(f"{name} ({count / total:.1%})" for name, count in summary.formats.most_common())
    return f"{shares}, by config.json alone" if summary.estimated else shares
