"""Tests of loading by Hub id, with the real huggingface_hub client and a fake Hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, hf_api

from kogtune import Engine, KogtuneError
from kogtune.daemon.due_jobs import deployments
from kogtune.daemon.settings import Settings
from kogtune.daemon.survey import survey
from kogtune.db.store import Store
from kogtune.engine.loader.checkpoint import Checkpoint
from kogtune.engine.tuning.usage_reports import UsageReportReader
from tests.support.servers import until

NAME, COMMIT = "maker/model", "c" * 40
TAGS = {"v1": "d" * 40}  # each is served from the folder of its name
HELLO = [{"role": "user", "content": "Hello"}]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        folder, path = self.server.folder, unquote(urlsplit(self.path).path)
        if not {*path.split("/")} & {"main", COMMIT, *TAGS, *TAGS.values()} and (
            "/revision/" in path or "/resolve/" in path
        ):
            return self.send_error(404)
        if tag := next((tag for tag, commit in TAGS.items() if {tag, commit} & {*path.split("/")}), None):
            folder = folder.with_name(tag)
        self.commit = TAGS.get(tag, COMMIT)
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}
        if path.startswith(f"/api/models/{NAME}/tree"):
            listed = [{"type": "file", "path": name, "size": len(it), "oid": oid(it)} for name, it in files.items()]
            self.answer(json.dumps(listed).encode())
        elif path.startswith(f"/api/models/{NAME}"):
            self.answer(
                json.dumps({"id": NAME, "sha": self.commit, "siblings": [{"rfilename": it} for it in files]}).encode()
            )
        elif (name := path.removeprefix(f"/{NAME}/resolve/").partition("/")[2]) in files:
            self.answer(files[name])
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def answer(self, content):
        self.send_response(200)
        for name, value in {
            "ETag": f'"{oid(content)}"',
            "X-Repo-Commit": self.commit,
            "Content-Length": len(content),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


def oid(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


@pytest.fixture
def published(model, tmp_path, monkeypatch):
    """Yield the folder that the fake Hub serves. It has a chat template for tools, and files that no engine needs."""
    folder = shutil.copytree(model("talker"), tmp_path / "published")
    extras = "additional_chat_templates/tool_use.jinja", "onnx/config.json", "modeling.py", "pytorch_model.bin"
    for name in extras:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{{ tools }} <tool_call>")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, url = folder, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()  # a session reads the proxy's settings once
        yield folder
        server.shutdown()
    huggingface_hub.close_session()


def behaviour(name):
    engine = Engine(name, "cpu")
    return engine.generate(HELLO, 4).token_ids, engine._core.target.tokenizer.tool_template


def test_a_hub_id_behaves_like_its_folder_online_and_offline(published, tmp_path, monkeypatch, warnings):
    expected = behaviour(published)
    assert expected[1] == "{{ tools }} <tool_call>"
    assert behaviour(NAME) == expected
    assert not [path for name in ("onnx", "*.py", "*.bin") for path in (tmp_path / "cache").rglob(name)]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert behaviour(NAME) == expected
    assert not [warning for warning in warnings() if "that are cached" in warning]


def test_a_snapshot_that_lacks_an_unneeded_file_loads_offline(published, monkeypatch):
    (published / "eval_results.json").write_text("{}")
    huggingface_hub.snapshot_download(NAME, ignore_patterns=["eval_results.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert behaviour(NAME) == behaviour(published)


def test_a_cached_revision_that_has_only_its_config_is_completed(published):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    assert Checkpoint(NAME, prefer_cache=True).tokenizer.has_chat_template


def test_a_sentencepiece_model_is_fetched(published):
    (published / "tokenizer.model").write_bytes(b"\xff")
    assert (Checkpoint(NAME)._files.folder / "tokenizer.model").read_bytes() == b"\xff"


def test_a_revision_is_what_the_engine_and_then_the_daemon_load(published, model, monkeypatch):
    older = shutil.copytree(model("llama2"), published.with_name("v1"))
    engine = Engine(NAME, "cpu", revision="v1")
    assert torch.equal(engine.logits([1, 2, 3]), Engine(older, "cpu").logits([1, 2, 3]))
    assert Checkpoint(NAME).config != Checkpoint(str(older)).config
    with pytest.raises(KogtuneError, match="didn't serve its revision v2"):
        Engine(NAME, "cpu", revision="v2")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    reports = UsageReportReader(Store().folder).read
    until(lambda: NAME in [report.model for report in reports()])
    states = survey(list(deployments(Settings(), reports())), Store()).states
    [state] = (state for deployment, state in states.items() if deployment.model == NAME)
    assert (state.deployment.revision, state.key) == ("v1", engine._core.target.key(1))


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [(".", "v1", "has no revisions"), ("shape:qwen3-8b", "v1", "has no revisions"), (NAME, "", "is not a branch")],
)
def test_a_revision_that_could_pin_nothing_is_refused(refused, name, revision, cause):
    assert cause in refused("lookup", name, "--revision", revision)


def test_an_unknown_id_is_refused_by_name(published):
    with pytest.raises(KogtuneError, match="maker/other is not a folder, and the Hugging Face Hub didn't serve it"):
        Engine("maker/other", "cpu")
