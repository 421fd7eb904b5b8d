"""`nybble info MODEL`."""

from nybble._checks import one_line
from nybble.cli.terminal import write
from nybble.engine import memory
from nybble.engine.summary import Summary, decline_reason, obstacle_on_every_gpu, obstacles, summarize
from nybble.layers import Architecture, DeltaNet, Experts, Kda, find


def model_info(source: str) -> None:
    """Ends with an error if no device of this machine can run the model."""
    summary = summarize(source)
    architecture = summary.architecture
    parameters = memory.parameters(architecture)
    on_gpu = f"{'about ' if summary.estimated else ''}{_needs(architecture, summary.gpu_bytes, 2)}"
    limit, found = obstacle_on_every_gpu(summary), obstacles(summary)
    rows = {
        "Architecture": f"{summary.kind}, {_layers(architecture)}",
        "Parameters": f"{parameters:,}",
        "Formats": _formats(summary),
        "Context": f"{architecture.max_positions:,} tokens",
        "On a CPU": _needs(architecture, 4 * parameters, 4),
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


def _needs(architecture: Architecture, weights: int, itemsize: int) -> str:
    kept, sliding = (itemsize * memory.cached_values(architecture, sliding=each) for each in (False, True))
    text = f"{memory.size_text(weights)} of weights, and {memory.size_text(kept + sliding)} of cache for each token"
    return f"{text}, or {memory.size_text(kept)} past the window of {architecture.window:,}" if sliding else text


def _layers(architecture: Architecture) -> str:
    layers = architecture.layers
    text = f"{len(layers)} layers of width {architecture.hidden_size:,}"
    for kind, name in (DeltaNet, "DeltaNet"), (Kda, "KDA"):
        if recurrent := len(find(kind, architecture)):
            text += f", {recurrent} of them {name}"
    if mlp := next(iter(find(Experts, architecture)), None):
        text += f", {mlp.router.top_k} of {mlp.down.shape[0]} experts for each token"
    return text


def _formats(summary: Summary) -> str:
    total = summary.formats.total()
    shares = ", ".join(f"{name} ({count / total:.1%})" for name, count in summary.formats.most_common())
    return f"{shares}, by config.json alone" if summary.estimated else shares
