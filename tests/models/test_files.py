"""Loading by name, through the real hub client, from a stand-in hub on loopback."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants, file_download

from jax_sampling_models import load
from tests.models.checkpoints import VOCAB_SIZE, edit_json, write_checkpoint

pytestmark = pytest.mark.oldest

NAME, COMMIT = "tiny/llama", "ab" * 20


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        files = {
            file.relative_to(self.server.folder).as_posix(): file.read_bytes()
            for file in self.server.folder.rglob("*.*")
        }
        name = path.rpartition("/")[2] if path.startswith("/api/") else path.split("/", 5)[-1]
        if "gated" in path:
            self.reply(403, error="GatedRepo")
        elif NAME not in path:
            self.reply(404, error="RepoNotFound")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/") and name in ("main", COMMIT):
            info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(info).encode())
        elif path.startswith("/api/"):
            self.reply(404, error="RevisionNotFound")
        elif name in files:
            self.server.fetched.add(name)
            self.reply(200, files[name])
        else:
            self.reply(404, error="EntryNotFound")

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def stop(server):
    server.shutdown()
    server.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.fetched = write_checkpoint(tmp_path / "repository", shards=2), set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    # Before version 1, the client copies this setting when it is imported.
    copied = "HUGGINGFACE_CO_URL_TEMPLATE"
    monkeypatch.setattr(file_download, copied, settings[copied], raising=False)
    yield server
    stop(server)


def test_fetches_only_what_it_reads_and_then_works_offline(hub, capfd):
    needed = {file.name for file in hub.folder.iterdir()}
    for name in ("modeling.py", "pytorch_model.bin", "consolidated.safetensors"):
        (hub.folder / name).write_text("unused")
    assert load(NAME).vocab_size == VOCAB_SIZE
    assert hub.fetched == needed
    assert capfd.readouterr().out == ""
    stop(hub)
    assert load(NAME).vocab_size == load(NAME, revision=COMMIT).vocab_size == VOCAB_SIZE


def test_further_templates_are_fetched_and_a_cache_without_them_still_loads(hub, tmp_path):
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text(
        "{{ tools }}{{ messages[0].content }}"
    )
    messages = [{"role": "user", "content": "Hi"}]
    assert load(NAME).tokenizer.render_chat(messages, tools=[1]) == "[1]Hi"
    stop(hub)
    assert load(NAME).tokenizer.render_chat(messages, tools=[1]) == "[1]Hi"
    (cached,) = tmp_path.glob("cache/*/snapshots/*/additional_chat_templates/tool_use.jinja")
    cached.unlink()
    assert load(NAME).vocab_size == VOCAB_SIZE


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.folder / "config.json", model_type="gemma2", architectures=["Gemma2ForCausalLM"])
    with pytest.raises(ValueError, match="Gemma2ForCausalLM"):
        load(NAME)
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("tiny/absent", None, "'tiny/absent' is neither a folder nor a model on the hub"),
        ("tiny/gated", None, "'tiny/gated' is gated"),
        (NAME, "v9", "has no revision 'v9'"),
    ],
)
def test_what_the_hub_lacks_is_one_line(hub, name, revision, message):
    with pytest.raises(OSError, match=f"^.*{message}.*$"):
        load(name, revision=revision)


def test_a_shard_that_the_hub_lacks_is_named(hub):
    (hub.folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="tiny/llama has no model-00002-of-00002"):
        load(NAME)


@pytest.mark.slow
def test_weights_that_cannot_be_fetched_are_not_taken_for_missing(hub, tmp_path):
    load(NAME)
    stop(hub)
    (cached,) = tmp_path.glob("cache/*/snapshots/*/model-00002-of-00002.safetensors")
    cached.unlink()
    with pytest.raises(OSError, match="nor cached in full, and its download failed"):
        load(NAME)


def test_offline_with_nothing_cached(hub):
    stop(hub)
    with pytest.raises(OSError, match=r"^'tiny/llama' is not a folder, nor cached in full, .*$"):
        load(NAME)
