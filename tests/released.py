"""Records a release's stored data and public names. test_released.py checks later versions against them.

    python -m tests.released tests/data/released/COMMIT

Run it on the release itself. Once a folder is committed, never edit it or record it again.
"""

import inspect
import json
import os
import shutil
import sys
import tempfile
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import get_args
from unittest import mock

import duckdb
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import kogtune
from kogtune.cli import main
from kogtune.daemon import settings
from kogtune.daemon.metrics import Metrics
from kogtune.daemon.status import Status
from kogtune.db.bundle import shipped_tunings
from kogtune.db.records import CONTEXT_RANGES, Origin, Outcome, Trial
from kogtune.db.store import Store
from kogtune.engine.backends.registry import BACKENDS
from kogtune.engine.loader import target
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.engine.parallel import devices
from kogtune.engine.parallel.placement import Placement, Rehearsal
from kogtune.engine.tuning.device_locks import LockKind
from kogtune.kernels.common.tracing import phases
from kogtune.kernels.hopper import config as hopper
from kogtune.kernels.portable import config as portable
from kogtune.probes.identity import Hardware
from kogtune.probes.readings import Wiring
from kogtune.server.openai.requests import ChatBody, CompletionBody
from tests.support import checkpoints, daemons, recorded, servers
from tests.support.builds import CARDS

STORE = "store.duckdb"
H100 = recorded.probe("h100").device
LOOKUPS = [
    "shape:llama-3.2-1b",
    "shape:llama-3.2-1b --context 9000",
    "shape:llama-3.2-1b --backend portable",
    "shape:qwen3-0.6b",
    "shape:smollm2-135m",
]
SETTINGS = """\
trials = 30
budget = "1m30s"
max_age = "7d"
quiet = 3600

[[models]]
model = "shape:smollm2-135m"
device = "cpu"
backend = "torch"
dtype = "bf16"
max_context = 256
contexts = [48, 200]

[[models]]
model = "shape:qwen3-8b"
devices = [0, 1]
"""


def command_json(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def on_an_h100():
    return mock.patch.object(target, "find_device", lambda wanted: H100)


def plain(value):
    """Return `value` as it would read back from a JSON file."""
    return json.loads(
        json.dumps(value, default=lambda it: asdict(it) if hasattr(it, "__dataclass_fields__") else str(it))
    )


def table_rows(path):
    """Return every row of a store, read with DuckDB alone."""
    with duckdb.connect(path, read_only=True) as connection:
        tables = {name: connection.sql(f"FROM {name} ORDER BY id") for name in ("probes", "links", "trials", "tunings")}
        return {name: [dict(zip(it.columns, row, strict=True)) for row in it.fetchall()] for name, it in tables.items()}


def key_strings():
    """Return the strings in tunings' keys. If one changes, the tunings and pins stored under it are orphaned."""
    configs = {**SHAPES, **checkpoints.EVERY}
    hardware = {
        "h100": H100.hardware,
        "h200": recorded.probe("h200").device.hardware,
        "cpu": Hardware("x86_64", 8, cpu_model="A CPU"),
        "partition": replace(CARDS["gfx942"].hardware, l2_bytes=4 << 20, partition="CPX/NPS4"),
    }
    one, two = H100, replace(H100, address="cuda:1", uuid="second")
    spec = read_spec(SHAPES["llama-3.2-1b"])
    placements = {
        "one": Placement(spec, (one,), 160, 0),
        "two": Placement(spec, (one, two), 160, 0),
        "crowded": Placement(spec, (one, one), 160, 0),
        "uneven": Placement(spec, (one, one, one, two), 160, 0),
        "rehearsed": Placement(spec, (one,), 160, 0, Rehearsal(8, 2.0)),
    }
    with mock.patch.object(devices, "wiring", lambda *_: Wiring("NVSwitch")):
        linked = devices.hardware_key([one, two])
    return {
        "model": {name: read_spec(config).key for name, config in configs.items()},
        "hardware": {name: it.key for name, it in hardware.items()} | {"linked": linked},
        "lanes": {name: it.lanes_key for name, it in placements.items()},
        "context_range": {name: str(last) for name, last in CONTEXT_RANGES.items()},
    }


def declared_names():
    """Return the names that users' code and files may use, as strings. A later version must keep every one."""
    python = [*kogtune.__all__, *(f"Reply field {at}: {it.name}" for at, it in enumerate(fields(kogtune.Reply)))]
    for owner in (kogtune.Engine, kogtune.Stream):
        for name, member in inspect.getmembers(owner):
            if not name.startswith("_") or (owner, name) == (kogtune.Engine, "__init__"):
                python += [f"{owner.__name__}.{name}{it}" for it in ("", *_parameters(member))]
    choices = {"hopper": hopper.CHOICES, "portable": portable.CHOICES}
    return {
        "python": python,
        "flags": [_flag(name, it) for name, command in main.commands.items() for it in command.params],
        "settings": [*settings.Settings.model_fields, *(f"models.{name}" for name in settings.Model.model_fields)],
        "request fields": [
            *(f"chat: {name}" for name in ChatBody.model_fields),
            *(f"completion: {name}" for name in CompletionBody.model_fields),
        ],
        "config fields": [f"{name}.{it.name}" for name, kind in BACKENDS.items() for it in fields(kind.config_type)],
        "config values": [
            f"{backend}.{name}={value!r}"
            for backend, table in choices.items()
            for name, values in table.items()
            for value in values
        ],
        "shapes": list(SHAPES),
        "outcomes and origins": [*get_args(Outcome), *get_args(Origin)],
        "trace phases": list(phases(read_spec(SHAPES["smollm2-135m"]).with_layers(1).dims)),
        "lock offsets": [f"{sign.name}={sign.value}" for sign in LockKind],
    }


def printed_names(model, scratch):
    """Run each command on a CPU, and return the JSON keys that it prints."""
    store, placed = ("--db", scratch / "printing.duckdb"), (model, "--device", "cpu")
    commands = [
        ("probe", "--quick"),
        ("tune", *placed, "--trials", 1),
        ("lookup", *placed),
        ("generate", *placed, "Hi", "--max-tokens", 2),
        ("bench", *placed, "--runs", 1, "--new-tokens", 2),
        ("history", *placed),
        ("pin", *placed),
        ("rollback", *placed, "--to", 1),
        ("report", "-o", scratch / "report.html"),
        ("export", scratch / "printing.parquet"),
        ("import", scratch / "printing.parquet"),
        ("status",),
    ]
    return {f"{name} --json": _key_paths(command_json(name, *rest, *store)) for name, *rest in commands}


def served_names(model, scratch):
    """Return the JSON keys of each route's response, and the metrics of the server and the daemon."""
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    requests = {
        "chat": (chat, "/v1/chat/completions"),
        "chat, streamed": (chat | streamed, "/v1/chat/completions"),
        "completion": ({"prompt": "Hi", "max_tokens": 2}, "/v1/completions"),
        "completion, streamed": ({"prompt": "Hi", "max_tokens": 2} | streamed, "/v1/completions"),
        "error": ({}, "/v1/completions"),
        "models": (None, "/v1/models"),
        "model": (None, "/v1/models/it"),
        "health": (None, "/health"),
    }
    with servers.in_a_thread(model, scratch / "serving.duckdb") as served:
        names = {name: _key_paths(served.ask(*request)[1]) for name, request in requests.items()}
        with served.sending(None, "/metrics") as connection:
            families = list(text_string_to_metric_families(connection.getresponse().read().decode()))
    daemon = Metrics(0, lambda: Status(running=True, doing="idle", jobs={"probed": 0}))
    daemon.close()
    return names | {"server metrics": _series(families), "daemon metrics": _series(daemon.collect())}


def _parameters(member):
    for at, it in enumerate(inspect.signature(member).parameters.values() if callable(member) else ()):
        place = "by name" if it.kind is it.KEYWORD_ONLY else f"at {at}"
        yield f"({it.name}{'' if it.default is it.empty else f'={it.default!r}'}, {place})"


def _flag(command, parameter):
    """Describe a flag, with its default and its environment variable if it has them."""
    info = parameter.to_info_dict()
    default = f"={info['default']}" if isinstance(info["default"], str | int | float) else ""
    return f"{command} {'/'.join(info['opts'])}{default}" + (f" ${info['envvar']}" if info["envvar"] else "")


def _key_paths(value, path=""):
    """Return the path of every key in a JSON value, except for keys that are data and not field names."""
    if isinstance(value, list):
        return sorted({found for item in value for found in _key_paths(item, f"{path}[]")})
    if not isinstance(value, dict) or path.endswith((".new_trials", ".changes")):
        return []
    return sorted(it for key, item in value.items() for it in (f"{path}.{key}", *_key_paths(item, f"{path}.{key}")))


def _series(families):
    ours = [family for family in families if family.name.startswith("kogtune") and "_created" not in family.name]
    samples = (sample for family in ours for sample in family.samples)
    return [*(f"{it.type} {it.name}" for it in ours), *(f"{it.name} {it.labels}" for it in samples)]


def _fill_store(store, scratch):
    """Fill the store from real measurements: the recorded probes, and shipped tunings with one parameter changed."""
    shipped = {(it.model_name, it.key.hardware, it.key.context_range): it for it in shipped_tunings()}

    def tuning(shape, context_range="1k", hardware=H100.hardware.key, **config):
        found = shipped[f"shape:{shape}", hardware, context_range]
        return replace(found, origin="tuned", config=found.config | config)

    h200, other = recorded.probe("h200"), Store(scratch / "other.duckdb")
    other.add_probe(h200.device.hardware.key, h200.device.driver, h200.to_json())
    other.add_tuning(tuning("qwen3-32b", hardware=h200.device.hardware.key))
    command_json("export", scratch / "other.parquet", "--db", other.path)
    command_json("import", scratch / "other.parquet")
    store.add_probe(H100.hardware.key, H100.driver, recorded.probe("h100").to_json())
    store.add_links(recorded.probe_json("h100")["links"])
    llama = tuning("llama-3.2-1b", backoff_ns=32)
    for number, outcome in enumerate(get_args(Outcome)):
        speed, config = llama.tokens_per_s if outcome == "ok" else None, llama.config | {"programs": 128 - number}
        store.add_trial(llama.key, Trial(config, 160, outcome, speed, "" if speed else f"it was {outcome}"))
    with on_an_h100():
        placed = target.resolve(target.Options("shape:llama-3.2-1b", backend="portable"), check_memory=False)
        for each in (
            llama,
            tuning("llama-3.2-1b", "long", backoff_ns=128),
            replace(llama, key=placed.key(160), config=asdict(placed.backend.default_config(placed.placement))),
            replace(llama, key=replace(llama.key, lanes="2 GPUs"), devices=("first", "second")),
            replace(tuning("qwen3-8b", "8k"), layers=4, default_tokens_per_s=None, model_name="모델's folder"),
            tuning("smollm2-135m", backoff_ns=32),
            tuning("qwen3-0.6b", backoff_ns=32),
            tuning("qwen3-0.6b", backoff_ns=128),
        ):
            store.add_tuning(each)
        command_json("pin", "shape:smollm2-135m")
        command_json("pin", "shape:smollm2-135m", "--release")
        command_json("pin", "shape:llama-3.2-1b")
        [earlier] = (
            it for it in command_json("history", "shape:qwen3-0.6b")["entries"] if it["config"]["backoff_ns"] == 32
        )
        command_json("rollback", "shape:qwen3-0.6b", "--to", earlier["number"])


def _copy_daemons_folder(store, folder):
    """Copy the folder while an engine and a daemon run. No job starts, as the engine hasn't been idle long enough."""
    engine = kogtune.Engine("shape:smollm2-135m", "cpu", max_context=64)
    engine.generate([1], 10)
    with daemons.daemon("--config", folder / "settings.toml") as running:
        running.until(lambda: any(b"tokens_per_s" in it.read_bytes() for it in store.folder.glob("*.note")))
        running.until(lambda: (status := running.status()) and status.doing == "idle" and status.items)
        shutil.copytree(store.folder, folder / store.folder.name)


def record(folder, scratch):
    def save(name, value):
        (folder / name).write_text(json.dumps(plain(value), indent=1, ensure_ascii=False) + "\n", "utf-8")

    folder.mkdir(parents=True)
    os.environ["KOGTUNE_DB"] = str(scratch / STORE)
    _fill_store(store := Store(), scratch)
    (folder / "settings.toml").write_text(SETTINGS)
    _copy_daemons_folder(store, folder)
    shutil.copy(store.path, folder)
    command_json("export", folder / "export.parquet")
    with on_an_h100():
        found = {it: command_json("lookup", *it.split()) for it in LOOKUPS}
    lookups = {arguments: {name: it[name] for name in ("backend", "config")} for arguments, it in found.items()}
    save(
        "meaning.json",
        {"lookups": lookups, "settings": settings.load(str(folder / "settings.toml"), [], {}).model_dump()},
    )
    save("keys.json", key_strings())
    model = checkpoints.talker(scratch / "talker")
    printed, served = printed_names(model, scratch), served_names(model, scratch)
    save("names.json", {"declared": declared_names(), "printed": printed, "served": served})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]), Path(temporary))
