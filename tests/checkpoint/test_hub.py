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
from nybble.checkpoint import Checkpoint, find_gguf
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
        files = {
            str(file.relative_to(hub.folder)): file.read_bytes() for file in hub.folder.rglob("*") if file.is_file()
        }
        is_recursive = "recursive=true" in self.path.lower()
        if hub.refusal:
            self.answer(*hub.refusal)
        elif hub.broken and path.endswith(hub.broken):
            self.answer(403)
        elif path.startswith("/api/") and (hub.kind == "files-only" or (hub.kind != "hub" and is_recursive)):
            self.answer(404)
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
            self.answer(200, body=json.dumps(listing).encode())
        elif path.startswith("/api/"):
            commit = "0" * 40 if hub.kind == "stale-mirror" else COMMIT
            record = {"id": "owner/name", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, body=json.dumps(record).encode())
        elif (name := unquote(path.split("/", 5)[-1])) in files and path.split("/")[4] in ("main", COMMIT):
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
    server.broken = ()  # the names of files that cannot be had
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
        ((404,), ValueError, "has no config.json, or is not on this mirror"),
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
    with refused("name the file" if hub.kind == "files-only" else "has no config.json; name one .* F32"):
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


hub_and_mirror = pytest.mark.parametrize("hub", ["hub", "mirror"], indirect=True)


def write_quitter(hub, shards=None):
    """A model that stops at once, but only by its generation_config.json."""
    write_model(hub.folder, CONFIG, arrays_of(random_model(CONFIG)), shards)
    write_json(hub.folder / "generation_config.json", {"eos_token_id": list(range(CONFIG["vocab_size"]))})


def finish_reason(source="owner/name"):
    return nybble.load(source, device="cpu").generate("Hi", max_tokens=2).finish_reason


def cache_all_but(hub, *names):
    for file in hub.folder.iterdir():
        if file.name not in names:
            huggingface_hub.hf_hub_download("owner/name", file.name)


@hub_and_mirror
def test_a_cache_with_the_weights_but_not_all_settings_is_completed(hub):
    write_quitter(hub)
    cache_all_but(hub, "generation_config.json")
    assert finish_reason() == "stop"


@pytest.mark.parametrize("broken", ["generation_config.json", "00002-of-00002.safetensors"])
def test_a_download_that_was_cut_off_fails_and_is_taken_up_again(hub, broken):
    write_quitter(hub, shards=2)
    hub.broken = broken
    with refused("answered 403", ConnectionError):
        finish_reason()
    hub.broken = ()
    assert finish_reason("hf.co/owner/name") == "stop"


@pytest.mark.parametrize("shards", [None, 2])
def test_a_model_that_another_program_cached_needs_no_network(hub, shards):
    write_quitter(hub, shards)
    cache_all_but(hub)
    unplug(hub)
    assert finish_reason() == "stop"


def test_without_a_network_a_cached_listing_reveals_a_missing_file(hub):
    write_quitter(hub)
    huggingface_hub.snapshot_download("owner/name", ignore_patterns="generation_config.json")
    unplug(hub)
    with refused("the hub is out of reach", ConnectionError):
        finish_reason()


def test_a_cached_tokenizer_needs_no_network(hub):
    cache_all_but(hub)
    unplug(hub)
    assert Checkpoint("owner/name").text("tokenizer.json") == (hub.folder / "tokenizer.json").read_text("utf-8")


@hub_and_mirror
def test_an_adapter_is_refused_though_the_weights_are_cached(hub):
    write_quitter(hub)
    cache_all_but(hub)
    write_json(hub.folder / "adapter_config.json", {"peft_type": "LORA"})
    with refused("owner/name has an adapter_config.json"):
        finish_reason()


def test_a_single_file_outranks_an_index(hub):
    write_model(hub.folder, {}, {"x": torch.zeros(1)}, shards=1)
    cache_all_but(hub)
    write_model(hub.folder, {}, {"x": torch.ones(1)})
    assert nybble.open_checkpoint("owner/name")["x"].tolist() == [1]


@hub_and_mirror
def test_named_templates_and_added_tokens_arrive(hub):
    (hub.folder / "additional_chat_templates").mkdir()
    names = ["added_tokens.json", *(f"additional_chat_templates/{name}.jinja" for name in ("tool_use", "rag"))]
    for name in (*names, "merges.txt"):
        (hub.folder / name).write_text(name)
    checkpoint = Checkpoint("owner/name")
    assert [(checkpoint.folder / name).read_text() for name in names] == names
    assert checkpoint.text("merges.txt") == "merges.txt"


TAGGED = {
    "q4_k_m": "Q3-4B-Q4_K_M.gguf",
    "Q4_K": "Q3-4B.Q4_K.gguf",
    "IQ4_XS": "Q3-4B-IQ4_XS-imat.gguf",
    "F16": "q3-4b-f16.gguf",
    "BF16": "BF16/Q3-4B-BF16-00002-of-00002.gguf",
    "Q4_K_XL": "Q3-4B-UD-Q4_K_XL.gguf",
    "ud-q4_k_m": "Q3-4B-UD-Q4_K_M.gguf",
    "Q3-4B.Q4_K.gguf": "Q3-4B.Q4_K.gguf",
}


def write_tagged(hub):
    (hub.folder / "BF16").mkdir()
    for name in (*TAGGED.values(), "BF16/Q3-4B-BF16-00001-of-00002.gguf", "mmproj-F16.gguf", "mtp-Q3-4B-F16.gguf"):
        (hub.folder / name).write_text(name)


@hub_and_mirror
def test_a_tag_picks_its_file_with_or_without_a_network(hub):
    write_tagged(hub)
    for tag in reversed(TAGGED):  # so that a file with a similar tag is cached already
        assert find_gguf(f"owner/name:{tag}").read_text() == TAGGED[tag]
    assert find_gguf("owner/name:bf16").with_name("Q3-4B-BF16-00001-of-00002.gguf").is_file()
    assert not [path for path in hub.requests if "mmproj" in path or "mtp" in path]
    unplug(hub)
    for tag, name in TAGGED.items():
        assert find_gguf(f"hf.co/owner/name:{tag}").read_text() == name


def test_a_tag_that_fits_no_file_or_several(hub):
    write_tagged(hub)
    with refused("the tag 'Q8_0'; .* BF16, F16, IQ4_XS, Q4_K, Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL$"):
        nybble.load("owner/name:Q8_0", device="cpu")
    (hub.folder / "other-F16.gguf").write_text("")
    with refused("fits other-F16.gguf, q3-4b-f16.gguf; name one"):
        nybble.load("owner/name:F16", device="cpu")
    hub.kind = "files-only"
    with refused("name the file: owner/name/FILE.gguf"):
        nybble.load("owner/name:Q4_K", device="cpu")


def test_a_tagged_model_loads(hub):
    path = write_gguf(hub.folder / "m-F32.gguf", CONFIG, arrays_of(random_model(CONFIG)))
    expected = nybble.load(path, device="cpu").generate([1], max_tokens=4)
    assert nybble.load("hf.co/owner/name:f32", device="cpu").generate([1], max_tokens=4) == expected
