import re
from pathlib import Path

import pytest

import nybble

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))
ENGINE = {"load", "Model", "Context", "Reply", "Stream", "open_checkpoint"}
NO_OPS = {*ENGINE, "Weight", "Activations", "tune", "device_info", "DeviceInfo", "pinned_array", "device_view"}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_op_has_a_row():
    rows = re.findall(r"^\| \[`(\w+)`\]\(\S+\)(?: \| [^|]+){3} \|$", prose(ROOT / "docs/ops.md"), re.MULTILINE)
    assert sorted(rows) == sorted(set(nybble.__all__) - NO_OPS - {"__version__"})


def test_the_readme_links_every_page():
    assert set(PAGES) <= {ROOT / path for path, _ in links(ROOT / "README.md")}


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
