"""The daemon's settings file, its systemd unit, and durations."""

import codecs
import configparser
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune import KogtuneError
from kogtune.daemon.publisher import StatusPublisher
from kogtune.daemon.settings import Model, Settings, load
from kogtune.durations import roughly, seconds

TEXT = """# 설정
trials = 30
budget = "1m30s"
max_age = "7d"
quiet = 2

[[models]]
model = "shape:qwen3-8b"
devices = [0, 1]
contexts = [160, 8000]
"""
EXPECTED = Settings(
    trials=30,
    budget=90,
    max_age=7 * 86400,
    quiet=2,
    models=[Model(model="shape:qwen3-8b", devices="0,1", contexts=[160, 8000])],
)


@pytest.fixture
def read(tmp_path):
    def run(content, models=(), **flags):
        (path := tmp_path / "daemon.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(str(path), models, flags)

    return run


@pytest.mark.parametrize(
    "saved",
    [
        TEXT,
        codecs.BOM_UTF8 + TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.rstrip(),
    ],
)
def test_encoding_and_line_endings_do_not_change_the_settings(read, saved):
    assert read(saved).model_dump() == EXPECTED.model_dump()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("trails = 3", "unknown key 'trails'; did you mean trials?"),
        ("[[models]]\nmodle = 'm'", "unknown key 'models[0].modle'; did you mean model?"),
        ("[[models]]\nmodel = 'm'\nquiet = 1", "unknown key 'models[0].quiet'; the keys are model, device"),
        ("[[models]]\ndevice = 'cpu'", "lacks models[0].model"),
        ("trials = 0", "bad trials, 0: input should be greater than or equal to 1"),
        ("trials = '9'", "bad trials, '9'"),
        ("trials = true", "bad trials, True"),
        ("budget = 'soon'", "bad budget: 'soon' is not a duration"),
        ("quiet = nan", "bad quiet, nan"),
        ("metrics_port = 70000", "bad metrics_port, 70000"),
        ("models = [{model = 'm', max_batch = 9}]", "bad models[0].max_batch, 9"),
        ("models = [{model = 'm', max_batch = 8, contexts = [160, 8000]}]", "list only one"),
        ("models = 'm'", "bad models, 'm'"),
        ("models = ['m', 3]", "bad models[1], 3: input should be a name or a table"),
        ("models = [{model = 'm', backend = 'vllm'}]", "bad models[0].backend, 'vllm'"),
        ("models = [{model = 'm', devices = 'auto'}]", "the daemon doesn't choose devices"),
        ("models = [{model = 'm', device = 'gpu0'}]", "bad models[0].device: 'gpu0' is not a device"),
        ("models = [{model = 'm', device = '0', devices = '1'}]", "leave one out"),
        ("models = [{model = 'm', contexts = [160, 1]}]", "bad models[0].contexts[1], 1"),
        ("\n\ntrials: 3", "at line 3"),
        (b"# caf\xe9", "not UTF-8"),
        pytest.param("#" * (2 << 20), "larger than 1 MiB", id="large"),
    ],
)
def test_an_unknown_key_or_a_bad_value_is_named(read, text, error):
    with pytest.raises(KogtuneError, match=r"daemon\.toml") as raised:
        read(text)
    assert error in str(raised.value)


def test_flags_override_the_file_and_folders_are_relative_to_it(read, tmp_path):
    (tmp_path / "own").mkdir()
    found = read("models = ['own', 'org/name']\ntrials = 5\nbudget = 7", [{"model": "m"}], trials=9, budget=None)
    assert ([it.model for it in found.models], found.trials, found.budget) == (
        [f"{tmp_path}/own", "org/name", "m"],
        9,
        7,
    )


def test_a_folder_that_appears_beside_the_file_later_is_found(read, tmp_path):
    settings = read("models = ['later']")
    assert settings.with_resolved_paths().models[0].model == "later"
    (tmp_path / "later").mkdir()
    assert settings.with_resolved_paths().models[0].model == f"{tmp_path}/later"


def test_the_systemd_unit_waits_for_the_network_and_runs_nvidia_modprobe_as_root():
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(Path(__file__).parents[2] / "docs/kogtune.service")
    assert all("network-online.target" in unit["Unit"][key] for key in ("Wants", "After"))
    assert unit["Service"]["ExecStartPre"].startswith("-+/usr/bin/nvidia-modprobe")


def test_the_command_refuses_bad_settings_in_one_line_and_touches_nothing(kogtune, db):
    for arguments, error in {
        ("--config", "missing.toml"): "No such file",
        ("--model", "m", "--devices", "auto"): "doesn't choose devices",
        ("--backend", "torch"): "applies to each --model",
    }.items():
        result = kogtune("daemon", "--once", *arguments)
        [line] = result.stderr.splitlines()
        assert result.exit_code != 0
        assert error in line
    assert not list(db.parent.iterdir())


def test_any_edit_of_a_file_loads_or_raises_kogtune_error(read):
    @given(st.integers(0, len(TEXT)), st.integers(0, 6), st.text("[]{}=\"',.\n\0 0-9aé", max_size=4))
    def check(at, cut, typed):
        with suppress(KogtuneError):
            assert read(TEXT[:at] + typed + TEXT[at + cut :]).budget > 0

    check()


@given(st.floats(2, 1e9))
def test_a_rough_duration_reads_back_about_the_same(count_s):
    assert seconds(roughly(count_s)) == pytest.approx(count_s, rel=0.25)


@given(st.dictionaries(st.sampled_from("dhms"), st.integers(1, 99), min_size=1), st.sampled_from(["", " "]))
def test_a_duration_is_the_sum_of_its_parts(parts, space):
    text = space.join(f"{count}{unit}" for unit, count in parts.items())
    assert seconds(text) == sum(count * {"d": 86400, "h": 3600, "m": 60, "s": 1}[unit] for unit, count in parts.items())


@pytest.mark.parametrize("text", ["1h30", "1 30", "1d 12", "6M"])
def test_an_ambiguous_duration_is_refused(text):
    with pytest.raises(ValueError, match="ambiguous"):
        seconds(text)


def test_the_metrics_listen_on_the_host_that_is_set(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, closing(StatusPublisher(tmp_path)) as publisher:
        port = taken.getsockname()[1]
        with pytest.raises(KogtuneError, match=f"port {port} of 127.0.0.1"):
            publisher.serve_metrics(load(None, [], {}).metrics_host, port)
        publisher.serve_metrics(load(None, [], {"metrics_host": "127.0.0.2"}).metrics_host, port)
        with closing(HTTPConnection("127.0.0.2", port)) as connection:
            connection.request("GET", "/metrics")
            assert b"kogtune_info{version=" in connection.getresponse().read()
