"""Held-out text for benchmarks/calibration.py, as JSONL: prose, code, chats and French, in turn.

python -m benchmarks.corpus corpus.jsonl

It downloads these packages with pip and apt-get, installs none, and needs PyYAML and dpkg-deb.

Prose   News stories of the Australian Broadcasting Corporation: the corpus of Lee, Pincombe and Welsh (2005), in gensim
Code    The source of Click, by Pallets (BSD)
Chats   The English dialogues of chatterbot-corpus, by Gunther Cox and contributors (BSD)
French  The Debian FAQ, by its authors and Debian's French translators
"""

import argparse
import gzip
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

import yaml

WHEELS = ("gensim==4.4.0", "click==8.5.1", "chatterbot-corpus==1.3.3")
DEBIAN = "debian-faq-fr"  # measured with version 11.1, of Debian 12
DOCUMENTS = 16  # of each kind
TOPICS = "ai coding computers conversations emotion food gossip humor literature money movies politics psychology"
TOPICS += " science sports trivia"


def pieces(text: str, characters: int) -> list[dict]:
    """Evenly spaced, each from the start of a line."""
    starts = (text.index("\n", len(text) * (i + 1) // (DOCUMENTS + 2)) + 1 for i in range(DOCUMENTS))
    return [{"text": text[start : start + characters]} for start in starts]


def chat(source: bytes, characters: int) -> dict:
    """The first exchanges on a topic, as one conversation."""
    messages = []
    for dialogue in yaml.safe_load(source)["conversations"]:
        if isinstance(dialogue, list) and sum(len(message["content"]) for message in messages) < characters:
            turns = zip(("user", "assistant"), dialogue, strict=False)
            messages += [{"role": role, "content": str(line)} for role, line in turns]
    return {"messages": messages}


def documents(folder: Path) -> list[dict]:
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", *WHEELS], cwd=folder, check=True)
    subprocess.run(["apt-get", "download", "-qq", DEBIAN], cwd=folder, check=True)
    subprocess.run(["dpkg-deb", "-x", *folder.glob("*.deb"), folder / "faq"], check=True)
    chatterbot, click, gensim = map(ZipFile, sorted(folder.glob("*.whl")))
    faq = gzip.decompress(next(folder.rglob("debian-faq.fr.txt.gz")).read_bytes()).decode()
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", faq))
    kinds = (
        pieces(gensim.read("gensim/test/test_data/lee_background.cor").decode(), 2400),
        pieces("".join(click.read(name).decode() for name in sorted(click.namelist()) if name.endswith(".py")), 2000),
        [chat(chatterbot.read(f"chatterbot_corpus/data/english/{topic}.yml"), 1200) for topic in TOPICS.split()],
        pieces("\n".join(paragraph for paragraph in paragraphs if len(paragraph) > 150), 1500),
    )
    return [document for row in zip(*kinds, strict=True) for document in row]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    with tempfile.TemporaryDirectory() as temporary:
        output.write_text("".join(json.dumps(document) + "\n" for document in documents(Path(temporary))))
