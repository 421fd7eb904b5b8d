"""The real hub client, against a hub that the test serves itself."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest
import torch

import nybble
from support.checkpoints import write_json, write_model, write_tokenizer
from support.errors import refused
from support.exports import assert_values
from support.gguf_models import write_gguf
from support.models import TINY, arrays_of, random_model
from support.weights import random_stored

COMMIT = "c" * 40
CONFIG = TINY["llama"]
also_on_a_mirror = pytest.mark.parametrize("hub", ["hub", "mirror", "stale-mirror", "files-only"], indirect=True)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        is_recursive = "recursive=true" in self.path.lower()
        if hub.refusal:
            self.answer(*hub.refusal)
        elif path.startswith("/api/") and (hub.kind == "files-only" or (hub.kind != "hub" and is_recursive)):
            self.answer(404)
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
            self.answer(200, body=json.dumps(listing).encode())
        elif path.startswith("/api/"):
            commit = "0" * 40 if hub.kind == "stale-mirror" else COMMIT
            record = {"id": "owner/name", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, body=json.dumps(record).encode())
        elif (name := unquote(path.rpartition("/")[2])) in files and path.split("/")[4] in ("main", COMMIT):
            self.answer(200, body=files[name])
        else:
            self.answer(404, "EntryNotFound" if hub.kind == "hub" else "")

    do_HEAD = do_GET

    def answer(self, status, code="", body=b""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(request, tmp_path, monkeypatch):
    """A mirror has no full listings, and gives no reason for a 404. A stale one names a commit that it lacks."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.kind = getattr(request, "param", "hub")
    server.folder, server.requests, server.refusal = write_tokenizer(tmp_path / "repo"), [], None
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    unplug(server)


def unplug(hub):
    hub.shutdown()
    hub.server_close()


@also_on_a_mirror
@pytest.mark.parametrize("shards", [None, 2])
def test_only_needed_files_are_fetched_and_only_once(hub, shards):
    write_model(hub.folder, CONFIG, arrays_of(random_model(CONFIG)), shards)
    for unwanted in ("unwanted.bin", "unwanted.safetensors"):
        (hub.folder / unwanted).write_bytes(b"0")
    if shards:
        index = hub.folder / "model.safetensors.index.json"
        placed = json.loads(index.read_text())["weight_map"]
        write_json(index, {"weight_map": placed | {"model.visual.weight": "unwanted.safetensors"}})
    expected = nybble.load(hub.folder, device="cpu").generate("Hi", max_tokens=4)

    assert nybble.load("owner/name", device="cpu").generate("Hi", max_tokens=4) == expected
    assert not [path for path in hub.requests if "unwanted" in path]
    hub.requests.clear()
    assert nybble.load("owner/name", device="cpu").generate("Hi", max_tokens=4) == expected
    assert not hub.requests


@also_on_a_mirror
def test_a_cache_that_holds_only_the_tokenizer_is_completed(hub):
    write_model(hub.folder, CONFIG, arrays_of(random_model(CONFIG)))
    write_json(hub.folder / "generation_config.json", {"eos_token_id": list(range(CONFIG["vocab_size"]))})
    for file in (hub.folder / "config.json", *hub.folder.glob("tokenizer*")):
        huggingface_hub.hf_hub_download("owner/name", file.name)
    assert nybble.load("owner/name", device="cpu").generate("Hi").finish_reason == "stop"


@also_on_a_mirror
def test_a_cached_model_without_a_tokenizer_needs_no_network(hub):
    write_model(hub.folder, CONFIG, arrays_of(random_model(CONFIG)))
    (hub.folder / "tokenizer.json").unlink()
    expected = nybble.load("owner/name", device="cpu").generate([1], max_tokens=4)
    unplug(hub)
    assert nybble.load("owner/name", device="cpu").generate([1], max_tokens=4) == expected


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    write_model(hub.folder, {"model_type": "gpt2"}, {"x": torch.ones(1)})
    with refused("gpt2"):
        nybble.load("owner/name", device="cpu")
    assert not [path for path in hub.requests if path.endswith("safetensors")]


@also_on_a_mirror
def test_a_repository_without_safetensors(hub):
    write_json(hub.folder / "config.json", CONFIG)
    with refused("reads weights from safetensors"):
        nybble.load("owner/name", device="cpu")


@pytest.mark.parametrize(
    ("refusal", "kind", "message"),
    [
        ((404, "RepoNotFound"), ValueError, "neither a folder nor a hub model"),
        ((403, "GatedRepo"), ValueError, "gated"),
        ((403,), ConnectionError, "answered 403"),
        ((404,), ValueError, "has no file config.json, or is not on this mirror"),
    ],
)
def test_refusals(hub, refusal, kind, message):
    hub.refusal = refusal
    with refused(message, kind):
        nybble.load("owner/name", device="cpu")


def test_no_network(hub):
    unplug(hub)
    with refused("cannot download owner/name: the hub is out of reach", ConnectionError):
        nybble.load("owner/name", device="cpu")


@pytest.mark.parametrize("source", ["./no/such/folder", "/no such folder", "a/b/c", "~nobody-at-all/x"])
def test_a_mistyped_folder_is_not_asked_for(hub, source):
    with refused("neither a folder nor a hub id"):
        nybble.load(source, device="cpu")
    assert not hub.requests


@also_on_a_mirror
def test_open_checkpoint_fetches_the_settings_and_only_the_shards_that_are_read(hub):
    _, given, values = random_stored("gptq", 8, 256)
    parts = {f"proj.{name}": torch.tensor(given[name]).contiguous() for name in ("qweight", "qzeros", "scales")}
    write_model(hub.folder, {}, parts | {"norm.weight": torch.ones(8)}, shards=4)
    write_json(hub.folder / "quantize_config.json", {"bits": 4, "group_size": 128})
    assert_values(nybble.open_checkpoint("owner/name")["proj.weight"], values)
    assert not [path for path in hub.requests if "00004-of" in path]


@also_on_a_mirror
def test_a_gguf_model_is_named_by_one_of_its_files(hub):
    write_gguf(hub.folder / "m[F32].gguf", CONFIG, arrays_of(random_model(CONFIG)), split_max_tensors=12)
    expected = nybble.load(hub.folder, device="cpu").generate([1], max_tokens=4)
    (hub.folder / "unwanted.gguf").write_bytes(b"GGUF")
    with refused("has no config.json; if it holds GGUF, name the file"):
        nybble.load("owner/name", device="cpu")
    with refused("owner/name has no file absent.gguf"):
        nybble.load("owner/name/absent.gguf", device="cpu")

    source = "owner/name/m[F32]-00002-of-00002.gguf"
    assert nybble.load(source, device="cpu").generate([1], max_tokens=4) == expected
    assert not [path for path in hub.requests if "unwanted" in path]
    hub.requests.clear()
    assert "token_embd.weight" in nybble.open_checkpoint(source)
    assert not hub.requests


@also_on_a_mirror
def test_a_gguf_model_with_a_part_missing(hub):
    write_gguf(hub.folder / "m.gguf", CONFIG, arrays_of(random_model(CONFIG)), split_max_tensors=12)
    (hub.folder / "m-00002-of-00002.gguf").unlink()
    for _ in ("from the hub", "from the cache"):
        with refused("has no file m-00002-of-00002.gguf"):
            nybble.load("owner/name/m-00001-of-00002.gguf", device="cpu")


@pytest.mark.parametrize("source", ["m.gguf", "models/m.gguf", "./a/b/m.gguf", "/a/b/m.gguf", "repo/old/m.gguf"])
def test_a_mistyped_gguf_file_is_not_asked_for(hub, source, monkeypatch):
    monkeypatch.chdir(hub.folder.parent)
    with refused("no such file"):
        nybble.load(source, device="cpu")
    assert not hub.requests
