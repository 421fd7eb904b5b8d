"""The plots of benchmarks/headline.py, batches.py and calibration.py."""

from pathlib import Path
from typing import Any, NamedTuple

OURS, PEER, REST, LOSS = "#1f6feb", "#8b949e", "#e6e9ed", "#cf222e"


class Figure(NamedTuple):
    """In tokens a second for "decode" and "prefill", and in microseconds for "linear" and "moe"."""

    task: str
    label: str
    ours: float
    limit: float
    peer_name: str = ""
    peer: float | None = None

    def share(self, value: float) -> float:
        """Of the limit's speed, in percent."""
        return 100 * (value / self.limit if self.task in ("decode", "prefill") else self.limit / value)


def _save(canvas: Any, path: Path) -> None:
    """The same figures give the same SVG."""
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": path.stem}):
        canvas.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def _panel(axes: Any, title: str, figures: list[Figure]) -> None:
    def bar(place: float, height: float, figure: Figure, value: float, color: str, note: str = "") -> None:
        axes.barh(place, figure.share(value), height, color=color)
        text = f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
        axes.text(figure.share(value) + 1, place, text + note, va="center", fontsize=8)

    axes.barh(range(len(figures)), 100, 0.8, color=REST)
    for place, figure in enumerate(figures):
        if figure.peer is None:
            bar(place, 0.8, figure, figure.ours, OURS)
            continue
        ratio = figure.share(figure.ours) / figure.share(figure.peer)
        bar(place - 0.2, 0.4, figure, figure.ours, OURS if ratio >= 1 else LOSS, f"  ({ratio:.2f} x the peer's speed)")
        bar(place + 0.2, 0.4, figure, figure.peer, PEER, f"  {figure.peer_name}")
    axes.set_yticks(range(len(figures)), [figure.label for figure in figures])
    axes.set_xticks(range(0, 101, 25))
    axes.set(xlim=(0, 140), ylim=(len(figures) - 0.5, -0.5))
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.spines[:].set_visible(False)
    axes.tick_params(left=False, labelsize=9)


def draw(card: str, figures: list[Figure], folder: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    pages = {
        "models": {"decode": "Decode, tokens/s", "prefill": "Prefill, tokens/s"},
        "products": {"linear": "linear in NVFP4, us", "moe": "moe in NVFP4, us; the peer's is its two GEMMs alone"},
    }
    figures = sorted(figures, key=lambda figure: figure.label if figure.task == "decode" else "")
    for name, titles in pages.items():
        groups = [[figure for figure in figures if figure.task == task] for task in titles]
        canvas = Canvas((8.5, 1.3 + 0.4 * sum(map(len, groups))), layout="constrained")
        panels = canvas.subplots(len(groups), sharex=True, height_ratios=[len(group) for group in groups])
        for axes, title, group in zip(panels, titles.values(), groups, strict=True):
            _panel(axes, title, group)
        panels[-1].set_xlabel(f"% of the limit of an {card}, with random weights", fontsize=9)
        _save(canvas, folder / f"{name}.svg")


def _curves(axes: Any, title: str, engines: dict[str, dict[int, float]]) -> None:
    for (engine, rates), color in zip(engines.items(), (OURS, PEER), strict=False):
        axes.plot(rates.values(), [rate / batch for batch, rate in rates.items()], "o-", color=color, label=engine)
    ours, *peers = engines.values()
    for batch, rate in ours.items():
        point, ratios = (rate, rate / batch), [rate / peer[batch] for peer in peers]
        label = [str(batch), *(f"{ratio:.2f}\u00d7" for ratio in ratios)]
        color, lift = (LOSS, 12) if min(ratios, default=1) < 1 else (OURS, 6)  # a loss has the peer's curve above it
        axes.plot(*point, "o", color=color)
        axes.annotate("\n".join(label), point, (4, lift), textcoords="offset points", fontsize=7, color=color)
    axes.margins(0.12, 0.25)
    axes.set(xscale="log", ylim=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def draw_batches(card: str, curves: dict[str, dict[str, dict[int, float]]], path: Path) -> None:
    """For each model, `curves` has our tokens a second in all at each size of batch, and then any peer's."""
    from matplotlib.figure import Figure as Canvas

    rows = -(-len(curves) // 2)
    canvas = Canvas((9, 0.6 + 2.6 * rows), layout="constrained")
    for place, (title, engines) in enumerate(curves.items(), 1):
        _curves(canvas.add_subplot(rows, 2, place), title, engines)
    key = "Each point has its batch size and its speed over vLLM's. Losses are red."
    canvas.supxlabel(f"Tokens/s in all, on an {card}, with random weights\n{key}", fontsize=9)
    canvas.supylabel("Tokens/s for each user", fontsize=9)
    _save(canvas, path)


def draw_quality(title: str, points: dict[str, tuple[float, float, float]], path: Path) -> None:
    """`points` has each file's megabytes, KL divergence and standard error. The names of ours start with "nybble"."""
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas((8.5, 4.2), layout="constrained")
    axes = canvas.subplots()
    for name, (size, divergence, error) in points.items():
        color, lift = (OURS, -4) if name.startswith("nybble") else (PEER, 4)
        axes.errorbar(size, divergence, error, fmt="o", color=color)
        is_crowded = any(0 < x / size - 1 < 0.05 and abs(y / divergence - 1) < 0.2 for x, y, _ in points.values())
        offset, side = ((-6, 0), "right") if is_crowded else ((6, lift), "left")
        axes.annotate(name, (size, divergence), offset, textcoords="offset points", ha=side, va="center", fontsize=8)
    left, right = axes.get_xlim()
    axes.set(xlim=(left, right + (right - left) / 3), ylim=0, xlabel="MB of tensors", ylabel="KL divergence, nats")
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    _save(canvas, path)
