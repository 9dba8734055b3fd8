"""What an operator uses: the settings file, the request log and the server's identity in its metrics."""

import json
import logging
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kogtune.cli.serve import serve
from kogtune.daemon.settings import load
from kogtune.probes.identity import identify
from kogtune.version import installed_version
from tests.support.servers import Script, in_a_process, in_a_thread, until

SECRET = "the launch codes"
SETTINGS = """
trials = 5
[[models]]
model = "maker/big"
revision = "v1"
devices = [0, 1]
max_batch = 4
contexts = [2048]
[[models]]
model = "maker/small"
[serve]
port = 9000
names = ["a", "b"]
drain = "2m"
log_requests = true
chat_template = "chat.jinja"
"""


def parameters(*arguments):
    return serve.make_context("serve", list(map(str, arguments))).params


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_daemons_file_sets_the_servers_options_and_flags_override_it(tmp_path, encoding):
    (file := tmp_path / "kogtune.toml").write_text(SETTINGS, encoding, newline="\r\n")
    filed = {"revision": "v1", "devices": "0,1", "max_batch": 4, "port": 9000, "names": ("a", "b"), "drain": 120}
    filed |= {"log_requests": True, "chat_template": str(tmp_path / "chat.jinja")}
    assert parameters("maker/big", "--config", file) == parameters("maker/big") | filed
    given = parameters("--config", file, "maker/small", "--port", 1, "--name", "c", "--drain", "1s")
    assert [given[it] for it in ("revision", "max_batch", "port", "names", "drain")] == [None, 8, 1, ("c",), 1]
    assert load(str(file), [], {}).trials == 5


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        (SETTINGS, [], "name the MODEL to serve; {} lists maker/big, maker/small"),
        (SETTINGS, ["maker/other"], "doesn't list maker/other"),
        ("", [], "lists none"),
        ("[serve]\nprot = 1", ["it"], "unknown key 'serve.prot'; did you mean port?"),
        ("[serve]\ndrain = 'soon'", ["it"], "bad serve.drain"),
        ("serve = 1", ["it"], "should be a table"),
    ],
)
def test_a_file_that_cant_set_up_the_server_is_refused(refused, tmp_path, text, arguments, cause):
    (file := tmp_path / "kogtune.toml").write_text(text)
    assert cause.format(file) in refused("serve", "--config", file, *arguments)


@pytest.mark.slow
def test_a_file_alone_starts_a_server_that_logs_to_stderr(model, tmp_path):
    shutil.copytree(model("talker"), tmp_path / "weights")
    (file := tmp_path / "kogtune.toml").write_text("models = ['weights']\n[serve]\nnames = ['it']\nlog_requests = true")
    with (tmp_path / "log").open("w") as log, in_a_process("--config", file, "--device", "cpu", stderr=log) as served:
        assert served.ask({"model": "it", "prompt": "Hello", "max_tokens": 2})[0] == 200
        until(lambda: '"outcome": "completed"' in (tmp_path / "log").read_text())


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(model, db, warnings, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "kogtune")

    def lines():
        return [json.loads(message) for message in caplog.messages if message.startswith("{")]

    with in_a_thread(model("talker"), db, log_requests=True) as served:
        _, answer = served.ask({"prompt": SECRET, "max_tokens": 3, "n": 2, "ignore_eos": True})
        assert served.ask({"prompt": SECRET, "temperature": SECRET})[0] == 400
        assert served.ask(None, "/no%0Athing?" + SECRET.replace(" ", "+"))[0] == 404
        assert served.ask(None, "/health")[0] == 200
        script = Script(served, monkeypatch, "one two", free=0)
        with served.sending({"prompt": SECRET}):
            served.until_admitted(1)
        until(lambda: len(lines()) == 4)
        script.let_go.set()
    assert [(line["path"], line["status"], line.get("outcome")) for line in lines()] == [
        ("/v1/completions", 200, "completed"),
        ("/v1/completions", 400, "refused"),
        ("/no\nthing", 404, None),
        ("/v1/completions", None, "cancelled"),
    ]
    first, usage = lines()[0], answer["usage"]
    assert (first["prompt_tokens"], first["reply_tokens"]) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert (first["client"], first["config_source"]) == ("127.0.0.1", "default")
    assert "launch" not in caplog.text


def test_the_metrics_say_what_is_served_and_whether_it_is_tuned(model, db):
    with in_a_thread(model("tiny"), db) as served, served.sending(None, "/metrics") as connection:
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        [info] = (sample for family in families for sample in family.samples if sample.name == "kogtune_info")
        assert info.labels == {
            "version": installed_version(),
            "model": "it",
            "card": identify("cpu").name,
            "driver": "",
            "backend": "torch",
            "kernel": served.engine.core.target.key(1).kernel,
            "config_source": "default",
        }
