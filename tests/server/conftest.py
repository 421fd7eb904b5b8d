import pytest

from support.checkpoints import write_json
from support.command_line import write_chat_model
from support.servers import Server

_TEMPLATE = """
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}
{%- if m.role == "system" and not loop.first %}{{ raise_exception("The system message must come first.") }}{% endif -%}
<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>CALL</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}{{ "<think>\\n\\n</think>\\n\\n" }}{% endif %}{% endif %}"""
_JSON_CALL = '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
_XML_CALL = (
    "<function={{ call.function.name }}>{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>"
)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A token for each byte, calls in JSON, and a switch for thinking."""
    template = _TEMPLATE.replace("CALL", _JSON_CALL)
    return write_chat_model(tmp_path_factory.mktemp("model"), template, max_position_embeddings=32768)


@pytest.fixture(scope="session")
def running_server(tmp_path_factory, checkpoint):
    with Server(tmp_path_factory.mktemp("server"), checkpoint) as server:
        yield server


@pytest.fixture
def server(running_server):
    """With the default flags."""
    yield running_server
    running_server.wait_for_load(0)
    (running_server.folder / "go").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """With two keys, one origin and room for four requests. Its model writes calls in XML."""
    model = write_chat_model(tmp_path_factory.mktemp("model"), _TEMPLATE.replace("CALL", _XML_CALL))
    flags = "--max-requests", 4, "--allow-origin", "http://localhost:3000"
    with Server(tmp_path_factory.mktemp("server"), model, *flags, key="first second") as server:
        server.key = "first"
        yield server


@pytest.fixture(scope="session")
def unscripted(tmp_path_factory):
    """The random model's own words, with its own sampling defaults, within a small cache."""
    model = write_chat_model(tmp_path_factory.mktemp("model"))
    write_json(model / "generation_config.json", {"do_sample": True, "temperature": 0.7, "top_k": 5, "top_p": 0.9})
    with Server(tmp_path_factory.mktemp("server"), model, "--cache-memory", "1MiB", scripted=False) as server:
        server.model = model
        yield server
