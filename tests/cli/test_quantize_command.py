"""`nybble quantize` with bad input, in the way of other files, interrupted, and on a GPU."""

import os
import pty
import re
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import nybble
from checkpoint.test_hub import hub as hub
from nybble import frameworks
from nybble.checkpoint import writer
from support.checkpoints import write_json, write_model
from support.models import ODD
from support.quantizing import CONFIGS, FORMATS, bf16_arrays, contents, exit_status, quantized, write_source

CONFIG = CONFIGS["qwen3"]
LAST = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("quantize") / "un modèle", CONFIG)


@pytest.fixture
def place(tmp_path, monkeypatch):
    """The current folder, which is empty."""
    (tmp_path / "place").mkdir()
    monkeypatch.chdir(tmp_path / "place")
    return tmp_path / "place"


@pytest.fixture
def refuse(capsys, place):
    """Expects one line, and no change to any file."""

    def tree():
        return {path: path.is_file() and path.read_bytes() for path in place.rglob("*")}

    def refuse(message, source, output="out", format="int4", *flags):
        before, _ = tree(), capsys.readouterr()
        assert exit_status(source, output, format, *flags) == 1
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        assert message in err
        assert tree() == before

    return refuse


def run_script(preparation, source, *flags, **options):
    arguments = ["quantize", str(source), "--format", "int8", "-o", "out", "--device", "cpu"]
    arguments += ["--calibration", "none", *flags]
    script = f"import os, resource, signal, nybble, nybble.cli\n{preparation}\nnybble.cli.main({arguments})"
    return subprocess.run([sys.executable, "-c", script], text=True, **{"stderr": subprocess.PIPE} | options)


@pytest.mark.parametrize(
    ("format", "flags", "message"),
    [
        ("Q4_K", [], "--format is 'Q4_K', but must be nvfp4, mxfp4, mxfp8, fp8, int4 or int8"),
        ("fp4", [], "compressed-tensors has no format for FP4 with float16 scales"),
        ("int4", ["--keep", "tail"], "--keep is 'tail', but must be body or head"),
        ("int4", ["--device", "tpu"], "device is 'tpu'"),
        ("int4", ["--compare", "absent.txt"], "--compare is 'absent.txt', which cannot be read"),
        ("int4", ["--compare", "~nobody-at-all/x"], "which cannot be read"),
        ("int4", ["--compare", "."], "which cannot be read"),
        ("int4", ["--compare", "blank.txt"], "which is empty"),
        ("int4", ["--compare", "latin.txt"], "which is not UTF-8 text (byte 3)"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_opened(place, refuse, format, flags, message):
    (place / "blank.txt").write_text(" \n")
    (place / "latin.txt").write_bytes("café au lait".encode("latin-1"))
    refuse(message, "./no such model", "out", format, *flags)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays: arrays.pop(LAST), f"tensor {LAST} is missing"),
        (lambda arrays: arrays.update({LAST: torch.ones(3, 32)}), f"tensor {LAST} has shape [3, 32]"),
        (lambda arrays: arrays.update({LAST: arrays[LAST].int()}), f"tensor {LAST} has dtype int32"),
        (lambda arrays: arrays.update({LAST.replace("1", "2"): torch.ones(3)}), "the config has no place for it"),
        (lambda arrays: arrays[LAST][5].fill_(torch.nan), f"tensor {LAST}: matrix holds NaN"),
    ],
)
def test_bad_tensors(tmp_path, refuse, change, message):
    change(arrays := bf16_arrays(CONFIG))
    refuse(message, write_source(tmp_path / "source", CONFIG, arrays))


def test_bad_models(tmp_path, source, refuse):
    refuse("neither a folder nor a hub id", "./no such model")
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf/model.gguf").write_bytes(b"GGUF")
    for name in ("gguf", "gguf/model.gguf"):
        refuse("is GGUF, but must be", tmp_path / name)
    refuse("is GGUF, but must be", "nobody/nothing:Q4_K_M")
    refuse("is quantized already", quantized(source, tmp_path / "int8", "int8"))
    refuse("nvfp4 needs K to be a multiple of 16", write_source(tmp_path / "odd", ODD["llama-odd"]), "out", "nvfp4")
    write_json(tmp_path / "odd/config.json", CONFIG | {"model_type": "gpt2"})
    refuse("model_type is 'gpt2'", tmp_path / "odd")
    bare = write_model(tmp_path / "bare", CONFIG, bf16_arrays(CONFIG))
    refuse("--compare needs a tokenizer", bare, "out", "int4", "--compare", __file__)


def test_a_vision_model_from_the_hub_brings_its_processor(hub, place, capsys):
    config = {"model_type": "qwen3_5", "text_config": CONFIGS["qwen3_5"], "vision_config": {"depth": 1}}
    write_source(hub.folder, config, bf16_arrays(CONFIGS["qwen3_5"]), shards=2)
    write_json(hub.folder / "preprocessor_config.json", {"patch_size": 16})
    nybble.load("owner/name", device="cpu")

    hub.refusal = (403,)
    assert "preprocessor_config.json" not in contents(quantized("owner/name", place / "cached", "int4"))
    assert "may lack the settings for images" in capsys.readouterr().err
    hub.refusal = None
    folder = quantized("owner/name", place / "out", "int4")
    assert not any(path.is_symlink() for path in folder.iterdir())
    for name in ("preprocessor_config.json", "tokenizer.json"):
        assert contents(folder)[name] == contents(hub.folder)[name]


@pytest.mark.parametrize("where", ["folder", "hub", "mirror"])
def test_the_result_gives_transformers_the_same_prompts(hub, place, where):
    hub.kind = "files-only" if where == "mirror" else "hub"
    write_source(hub.folder, CONFIG)
    (hub.folder / "chat_template.jinja").write_text("plain {{ messages[0].content }}")
    (hub.folder / "additional_chat_templates").mkdir()
    names = ["tool_use"] if where == "mirror" else ["tool_use", "brief"]  # only a listing shows the second
    for name in names:
        (hub.folder / f"additional_chat_templates/{name}.jinja").write_text(name + "<|new|>{{ messages[0].content }}")
    write_json(hub.folder / "added_tokens.json", {"<|new|>": 259})
    (hub.folder / "LICENSE").write_text("Free")
    (hub.folder / "training_args.bin").write_text("private")

    for flags in ([], ["--overwrite"]):
        folder = quantized(hub.folder if where == "folder" else "owner/name", place / "out", "int4", *flags)
    assert contents(hub.folder).keys() ^ contents(folder).keys() == {"training_args.bin", "nybble_manifest.json"}
    chat, tokenizers = (
        [{"role": "user", "content": "Hi"}],
        map(transformers.AutoTokenizer.from_pretrained, (hub.folder, folder)),
    )
    settings = [{}, {"tools": [{"name": "f"}]}, {"chat_template": names[-1]}]
    before, after = ([t.apply_chat_template(chat, return_dict=False, **s) for s in settings] for t in tokenizers)
    assert after == before
    assert [259 in ids for ids in after] == [False, True, True]


def test_a_tokenizer_without_tokenizer_json_comes_from_the_hub_or_fails(hub, place):
    write_source(hub.folder, CONFIG).joinpath("tokenizer.json").unlink()
    files = {"vocab.json": b'{"a": 0}', "merges.txt": b"#version: 0.2"}
    for name, text in files.items():
        (hub.folder / name).write_bytes(text)
    hub.broken = "merges.txt"
    assert exit_status("owner/name", "out", "int4") == 1
    hub.broken = ()
    assert files.items() < contents(quantized("owner/name", place / "out", "int4")).items()


def test_a_dangling_link_is_not_left_out(tmp_path, refuse):
    source = write_source(tmp_path / "source", CONFIG)
    (source / "vocab.json").symlink_to("gone")
    refuse("vocab.json is a link to gone", source)


def test_an_earlier_result_is_replaced_only_when_asked(source, place, refuse, monkeypatch):
    expected = contents(quantized(source, place / "new/folders/fp8", "fp8"))
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_SHARD_BYTES", 30_000)
        quantized(source, place / "out", "int4")
    refuse("pass --overwrite", source)
    assert contents(quantized(source, place / "out", "fp8", "--overwrite")) == expected
    assert sorted(path.name for path in place.iterdir()) == ["new", "out"]


def test_an_empty_folder_behind_a_link_is_filled(source, place):
    (place / "real").mkdir()
    (place / "link").symlink_to("real")
    assert quantized(source, place / "link", "int4").is_symlink()
    assert (place / "real/config.json").is_file()


def test_nothing_else_is_ever_replaced(source, place, refuse):
    refuse("the current folder", source, ".", "int4", "--overwrite")
    refuse("must name a folder", source, "", "int4", "--overwrite")
    own = write_source(place / "own", CONFIG)
    refuse("the model itself", own, "./own/../own", "int4", "--overwrite")
    refuse("has no nybble_manifest.json", source, own, "int4", "--overwrite")
    (own / "notes.txt").write_text("mine")
    refuse("is not a folder", source, own / "notes.txt", "int4", "--overwrite")
    refuse("is not a folder", source, own / "notes.txt/out")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: (out / "notes.txt").write_text("mine"), "holds notes.txt"),
        (lambda out: (out / "runs").mkdir(), "holds runs"),
        (lambda out: (out / "tokenizer_config.json").write_text("{}"), "tokenizer_config.json that has changed"),
        (lambda out: save_file(bf16_arrays(CONFIG), out / "model.safetensors"), "model.safetensors that has changed"),
        (lambda out: (out / "nybble_manifest.json").write_text("{"), "has no nybble_manifest.json"),
        (lambda out: (out / "nybble_manifest.json").unlink(), "has no nybble_manifest.json"),
    ],
)
def test_a_result_that_someone_has_changed_is_not_replaced(source, place, refuse, change, message):
    change(quantized(source, place / "out", "int4"))
    refuse(message, source, "out", "int4", "--overwrite")


def test_a_private_folder_stays_private(source, place):
    (place / "out").mkdir(0o700)
    assert quantized(source, place / "out", "int4").stat().st_mode & 0o777 == 0o700


def test_a_folder_that_appears_meanwhile_is_left_alone(source, place, monkeypatch, capsys):
    def quantize(*arguments, real=nybble.quantize, **options):
        (place / "out").mkdir(exist_ok=True)
        (place / "out/config.json").write_text("theirs")
        return real(*arguments, **options)

    monkeypatch.setattr(nybble, "quantize", quantize)
    assert exit_status(source, "out", "int8") == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert [*place.iterdir(), contents(place / "out")] == [place / "out", {"config.json": b"theirs"}]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_what_was_there(source, place, number):
    before = contents(quantized(source, place / "out", "int4"))
    preparation = f"""
signal.signal({number}, signal.default_int_handler if {number} == signal.SIGINT else signal.SIG_DFL)
nybble.checkpoint.writer._SHARD_BYTES = 1
nybble.quantize = lambda *_, **__: signal.raise_signal({number})
"""
    result = run_script(preparation, source, "--overwrite")
    assert (result.returncode, result.stderr.strip()) == (128 + number, "")
    assert [*place.iterdir(), contents(place / "out")] == [place / "out", before]


@pytest.mark.parametrize("step", [1, 2])
def test_an_interrupt_while_folders_change_places_leaves_a_whole_one(source, place, monkeypatch, step):
    new, old = (
        contents(quantized(source, place.parent / "new", "fp8")),
        contents(quantized(source, place / "out", "int4")),
    )
    moved = []

    def rename(path, target, real=Path.rename):
        real(path, target)
        moved.extend([target] * target.is_dir())
        if len(moved) == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename)
    assert exit_status(source, "out", "fp8", "--overwrite") == 130
    assert [*place.iterdir(), contents(place / "out")] == [place / "out", old if step == 1 else new]


@pytest.mark.parametrize("limit", [1_000, 100_000], ids=["in the tokenizer", "in a shard"])
def test_a_disk_that_takes_no_more(source, place, limit):
    result = run_script(f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))", source)
    assert result.returncode == 1
    assert result.stderr.startswith("nybble: cannot write out: File too large")
    assert result.stderr.count("\n") == 1
    assert not list(place.iterdir())


def test_files_follow_the_umask_and_need_no_framework(source, place):
    check = "import atexit, sys; atexit.register(lambda: print(*{'torch', 'transformers', 'jax'} & set(sys.modules)))"
    result = run_script(f"os.umask(0o027); {check}", source, "--calibration", "self", stdout=subprocess.PIPE)
    assert (result.returncode, result.stdout) == (0, "\n")
    assert (place / "out").stat().st_mode & 0o777 == 0o750
    assert {path.stat().st_mode & 0o777 for path in (place / "out").iterdir()} == {0o640}


def test_only_one_shard_is_held(source, place, monkeypatch):
    seen, held = [], []

    def add(self, tensors, real=writer.Writer.add):
        held.append(sum(array.nbytes for reference in seen if (array := reference()) is not None))
        seen.extend(weakref.ref(array) for array in tensors.values())
        real(self, tensors)

    monkeypatch.setattr(writer.Writer, "add", add)
    monkeypatch.setattr(writer, "_SHARD_BYTES", 60_000)
    quantized(source, place / "out", "int8")
    assert len(list(place.glob("out/*.safetensors"))) > 3
    assert 30_000 < max(held) <= 60_000


def test_progress_in_a_log(source, place, capsys, monkeypatch):
    monkeypatch.setattr("nybble.cli.progress._LOG_SECONDS", 0)
    quantized(source, place / "out", "int4")
    out, err = capsys.readouterr()
    *progress, summary = err.splitlines()
    shares = [int(re.fullmatch(r"Quantizing (\d+)%, 0:00:\d\d left", line)[1]) for line in progress]
    assert (out, shares, shares[-1]) == ("", sorted(shares), 100)
    assert len(set(shares)) > 10
    assert "on cpu: int4 with a scale for every 64 weights" in summary


def test_progress_on_a_terminal(source, place):
    reader, terminal = pty.openpty()
    status = run_script("", source, stderr=terminal, env=os.environ | {"TERM": "xterm"}, timeout=60).returncode
    shown = os.read(reader, 1 << 16).decode(errors="replace")
    os.close(reader), os.close(terminal)
    assert status == 0
    assert "Quantizing" in shown


def test_a_gpu_writes_the_same_bytes(any_gpu, source, place, monkeypatch):
    devices = set()

    def quantize(matrix, *arguments, real=nybble.quantize, **options):
        devices.add(frameworks.cuda_device(matrix))
        return real(matrix, *arguments, **options)

    expected = {format: contents(quantized(source, place / format, format)) for format in FORMATS}
    monkeypatch.setattr(nybble, "quantize", quantize)
    for format in FORMATS:
        assert contents(quantized(source, place / f"{format}-gpu", format, "--device", "auto")) == expected[format]
    assert devices == {0}
