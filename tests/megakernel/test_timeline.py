"""The megakernel's timeline, and `nybble bench --trace`."""

import json
from itertools import pairwise

import numpy as np
import pytest
from typer.testing import CliRunner

from nybble.cli import app
from nybble.megakernel.timeline import Timeline
from nybble.runtime import meters
from support.checkpoints import write_model
from support.engine import CONFIGS, HYBRID, case, prefilled


@pytest.mark.parametrize("name", [HYBRID, "qwen3_5_moe"])
def test_a_timeline_follows_the_plan_and_changes_nothing(device, name):
    model = case(name).model()
    context, tokens = prefilled(model, [1, 2])[0], []
    expected = context.copy().decode(2, stop_tokens=())
    timeline = Timeline.record(model._backend.megakernel, lambda: tokens.extend(context.decode(2, stop_tokens=())))
    assert tokens == expected

    has_work, took_part = model._backend.megakernel.plan.ranges()["count"] > 0, ~np.isnan(timeline.moments[..., 0])
    certain = [i for i, name in enumerate(timeline.names) if i > 1 and name != "attention"]
    assert (took_part == has_work)[:, certain].all()
    for block, moments in enumerate(timeline.moments):
        assert (np.diff(moments[took_part[block]].ravel()) >= 0).all()
    assert sum(total.phases for total in timeline.totals()) == len(timeline.names)
    assert sum(total.elapsed for total in timeline.totals()) == pytest.approx(np.nanmax(timeline.moments))


def test_bench_writes_a_trace(device, tmp_path, monkeypatch):
    monkeypatch.setattr(meters, "read_limit", lambda gpu: 1e12)
    monkeypatch.setattr(meters, "joules", lambda gpu: None)
    folder, path = write_model(tmp_path, CONFIGS["llama"], case("llama").arrays), tmp_path / "trace.json"
    arguments = ["bench", "-m", str(folder), "--prompt-tokens", "2", "--tokens", "1", "--trace", str(path)]
    result = CliRunner().invoke(app, [*arguments, "--device", "cuda"], catch_exceptions=False)
    assert "swiglu" in result.output

    spans = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {"waiting", "sample", "attention", "merge"} <= {span["name"] for span in spans}
    assert len({span["tid"] for span in spans}) == device.multiprocessors
    for first, second in pairwise(spans):
        assert first["tid"] != second["tid"] or first["ts"] <= first["ts"] + first["dur"] <= second["ts"] + 2e-3
    with pytest.raises(ValueError, match="--trace records the megakernel, which needs a GPU"):
        CliRunner().invoke(app, [*arguments, "--device", "cpu"], catch_exceptions=False)
