"""The `export` and `import` commands, and the shipped tunings."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kogtune import KogtuneError, probing
from kogtune.db import bundle
from kogtune.db.records import StoreError, Tuning
from kogtune.db.store import Store
from kogtune.engine.loader import target
from kogtune.engine.loader.target import Options, resolve
from kogtune.fleet.transfer import export_to, import_from
from kogtune.kernels.formats import ROUNDED_FORMATS
from kogtune.kernels.releases import RELEASE
from kogtune.kernels.version import kernel_digest
from kogtune.tuner import weight_formats
from tests.support import recorded
from tests.support.full_disk import full_disk
from tests.support.markers import slow_case

PROBE = recorded.probe("h100")


@pytest.fixture
def plug_in(monkeypatch):
    def plug(device=PROBE.device):
        monkeypatch.setattr(target, "find_device", lambda wanted: device)
        monkeypatch.setattr(weight_formats, "total_bytes", lambda device: 80 << 30)

    plug()
    return plug


@pytest.fixture
def tuning(plug_in):
    placed = resolve(Options("shape:qwen3-8b"), check_memory=False)
    config = asdict(placed.backend.default_config(placed.placement)) | {"backoff_ns": 32}
    name = "'); DROP TABLE tunings; --"
    return Tuning(placed.key(160), config, 160, 200.0, 190.0, "580", name, ("u",), measured_at=datetime(2026, 1, 1))


@pytest.fixture
def exported(tmp_path, tuning):
    source = Store(tmp_path / "source.duckdb")
    source.add_probe(PROBE.device.hardware.key, PROBE.device.driver, PROBE.to_json())
    source.add_tuning(replace(tuning, tokens_per_s=150.0))
    source.add_tuning(tuning.with_origin("pin", pinned=True))
    export_to(path := tmp_path / "it's [a] *.parquet", source)
    (tmp_path / "it's a decoy.parquet").write_text("the export's name would match this file if it were a glob")
    return path


def edit(path, select):
    """Rewrite an export through this SELECT list."""
    (plain := path.with_name("plain")).write_bytes(path.read_bytes())
    duckdb.connect().execute(f"COPY (SELECT {select} FROM read_parquet('{plain}')) TO ? (FORMAT parquet)", [str(path)])


def test_one_host_tunes_for_another_and_importing_twice_changes_nothing(exported, tuning, db, kogtune_json, tmp_path):
    assert kogtune_json("import", exported) == {"probes": 1, "tunings": 1, "left_out": {}}
    [found] = Store().current_tunings()
    assert (found, found.measured_at) == (tuning.with_origin("import"), tuning.measured_at)
    assert kogtune_json("lookup", "shape:qwen3-8b")["config"] == tuning.config
    assert probing.usable_probe(PROBE.device, Store()) == PROBE.found
    assert probing.history(Store(), 5) == {}  # an imported probe is not one of this host's devices
    before = db.read_bytes()
    assert (kogtune_json("import", exported)["tunings"], db.read_bytes()) == (0, before)
    assert kogtune_json("export", tmp_path / "again")["tunings"] == 1
    assert bundle.read(tmp_path / "again") == bundle.read(exported)


def test_only_an_export_with_a_batch_has_the_new_format_and_a_pin_blocks_only_its_batch_size(tuning, tmp_path):
    def exported_format():
        export_to(path, source)
        return duckdb.read_parquet(str(path)).select("format").distinct().fetchall()

    source, path = Store(tmp_path / "source.duckdb"), tmp_path / "export.parquet"
    source.add_tuning(tuning)
    assert exported_format() == [(1,)]
    batched = [replace(tuning, key=replace(tuning.key, context_range="any", max_batch=size)) for size in (4, 8)]
    source.import_rows([], batched)
    assert exported_format() == [(2,)]
    Store().add_tuning(replace(batched[0], pinned=True, measured_at=datetime(2025, 1, 1)))
    assert import_from(path, Store()).left_out == {"a config is pinned": 1}
    assert {it.key: it.origin for it in Store().current_tunings()} == {
        tuning.key: "import",
        batched[0].key: "tuned",
        batched[1].key: "import",
    }


@pytest.mark.parametrize(
    ("local", "is_replaced"),
    [
        ({"tokens_per_s": 210.0}, False),
        ({"tokens_per_s": 199.5}, False),
        ({"tokens_per_s": 190.0}, True),
        ({"tokens_per_s": 195.0, "default_tokens_per_s": 180.0}, False),  # a better config, on a slower card
        ({"tokens_per_s": 100.0, "context": 1000}, False),
        ({"tokens_per_s": 900.0, "layers": 4}, True),
        ({"tokens_per_s": 100.0, "pinned": True}, False),
    ],
)
def test_an_import_replaces_a_local_tuning_only_if_it_is_better(exported, tuning, local, is_replaced):
    ours = replace(tuning, config=tuning.config | {"backoff_ns": 128}, measured_at=datetime(2025, 1, 1), **local)
    Store().add_tuning(ours)
    assert import_from(exported, Store()).tunings == is_replaced
    assert Store().current_tunings()[0].config == (tuning if is_replaced else ours).config


@pytest.mark.parametrize(
    ("origin", "backoff_ns", "card", "is_replaced"),
    [
        ("import", 32, "other", True),
        ("import", 128, "u", True),
        ("import", 128, "other", False),
        ("tuned", 32, "u", False),
    ],
)
def test_a_newer_import_of_the_same_config_or_gpu_replaces_a_faster_older_one(
    exported, tuning, origin, backoff_ns, card, is_replaced
):
    earlier = replace(tuning, origin=origin, driver="575", tokens_per_s=210.0, measured_at=datetime(2025, 1, 1))
    Store().add_tuning(replace(earlier, config=tuning.config | {"backoff_ns": backoff_ns}, devices=(card,)))
    import_from(exported, Store())
    assert Store().current_tunings()[0].driver == ("580" if is_replaced else "575")


@pytest.mark.parametrize(
    ("select", "error"),
    [
        ("* REPLACE (3 AS format)", "newer kogtune"),
        ("* REPLACE (if(kind = 'probe', 1, 2) AS format)", "newer kogtune"),
        ("* REPLACE (2 AS format)", "no INTEGER column max_batch"),
        ("* REPLACE (2 AS format), 9 AS max_batch", "a max_batch of 9"),
        ("* REPLACE (2 AS format), NULL::INTEGER AS max_batch", "a max_batch of None"),
        ("* REPLACE (2 AS format, 'torch' AS backend), 8 AS max_batch", "the torch backend is never tuned for"),
        ("* REPLACE (2 AS format), 8 AS max_batch", "that of a batch is 'any'"),
        ("* REPLACE ('any' AS context_range)", "not in the range 'any'"),
        ("* EXCLUDE (kernel)", "no VARCHAR column kernel"),
        ("* REPLACE (context::VARCHAR AS context)", "no INTEGER column context"),
        ("* REPLACE ('trial' AS kind)", "kind is 'trial'"),
        ("* REPLACE ('nan'::DOUBLE AS tokens_per_s)", "tuning 1 has a speed of nan"),
        ("* REPLACE (-1::DOUBLE AS default_tokens_per_s)", "a speed of -1"),
        ("* REPLACE (9000 AS context)", "not in the range '1k'"),
        ("* REPLACE (0 AS layers)", "0 layers"),
        ("* REPLACE ('os.system' AS backend)", "the backend 'os.system'"),
        ("* REPLACE (chr(27) || '[2J' AS model_name)", "a model_name that is"),
        ("* REPLACE ('{' AS config)", "config is not JSON"),
        ("* REPLACE ('[1]' AS config)", "not an object"),
        ("""* REPLACE ('{"warps": 8}' AS config)""", "not the hopper backend's"),
        (
            """* REPLACE (replace(config, '"backoff_ns": 32', '"backoff_ns": "32); trap;"') AS config)""",
            "backoff_ns is",
        ),
        ("* REPLACE (TIMESTAMP '2999-01-01' AS measured_at)", "not in the past"),
        ("* REPLACE ('{}' AS result)", "probe 1 has a result that"),
        (
            """* REPLACE (regexp_replace(result, '(read_gb_per_s": )[0-9.]+', '\\1NaN') AS result)""",
            "has a result that",
        ),
        ("""* REPLACE (regexp_replace(result, '(read_gb_per_s": )[0-9.]+', '\\1 0') AS result)""", "no device could"),
        ("""* REPLACE (replace(result, '[[8, ', '[[1, 9999], [8, ') AS result)""", "no device could"),
        ("* REPLACE ('575' AS driver)", "another hardware or driver"),
        ("*, unnest(range(2))", "two of its rows have the same key"),
        ("* REPLACE ('{}' AS result), unnest(range(3000))", "more than 5,000 rows"),
        ("*, unnest(range(2000))", "or 32 MiB"),
    ],
)
def test_a_bad_value_is_named_and_nothing_is_imported(exported, kogtune, db, select, error):
    edit(exported, select)
    result = kogtune("import", exported)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, db.exists()) == (1, False)
    assert error in line


@pytest.mark.parametrize("column", list(bundle._COLUMNS[1]))
def test_a_null_is_refused_unless_the_column_is_optional(exported, kogtune, column):
    edit(exported, f"* REPLACE (if(kind = 'tuning', NULL, {column}) AS {column})")
    may_be_null = column in ("driver", "default_tokens_per_s", "model_name", "devices", "layers", "result")
    assert kogtune("import", exported).exit_code == (not may_be_null)


def test_a_file_that_is_not_an_export_is_refused(exported, kogtune, tmp_path):
    for content in (b"", b"some text", exported.read_bytes()[:-9]):
        exported.write_bytes(content)
        assert "not Parquet" in kogtune("import", exported).stderr
    with exported.open("wb") as file:
        file.truncate(1 << 30)
    for path, error in {exported: "larger than", tmp_path: "not a plain file", "missing": "No such file"}.items():
        assert error in kogtune("import", path).stderr


@pytest.mark.parametrize("examples", [12, slow_case(100)])
def test_a_corrupt_byte_gives_a_kogtune_error_or_a_readable_store(exported, examples):
    whole = exported.read_bytes()

    @settings(max_examples=examples)
    @given(st.integers(1, len(whole)), st.integers(1, 255))
    def check(from_end, flipped):
        damaged = bytearray(whole)
        damaged[-from_end] ^= flipped
        exported.write_bytes(damaged)
        with suppress(KogtuneError, StoreError):
            import_from(exported, Store())
        assert all(0 < tuning.tokens_per_s <= 1e6 for tuning in Store().current_tunings())

    check()


def test_export_refuses_an_empty_store_and_a_bad_output_path(exported, tuning, kogtune, db):
    before = exported.read_bytes()
    assert "nothing to export" in kogtune("export", exported).stderr
    Store().add_tuning(tuning)
    assert "the store itself" in kogtune("export", db).stderr
    assert "No such file" in kogtune("export", db.parent / "missing" / "file").stderr
    assert (exported.read_bytes(), Store().current_tunings()) == (before, [tuning])


def test_export_skips_the_rows_that_an_import_would_refuse(tuning, tmp_path, monkeypatch, warnings):
    monkeypatch.setattr(bundle, "MAX_ROWS", 2)
    source, oddities = (
        Store(tmp_path / "source"),
        [{}, {}, {"model_name": "a\tb"}, {"measured_at": datetime(2999, 1, 1)}],
    )
    for number, odd in enumerate(oddities):
        source.add_tuning(replace(tuning, key=replace(tuning.key, kernel=f"v{number}"), **odd))
    export_to(tmp_path / "export", source)
    assert import_from(tmp_path / "export", Store()).tunings == 2
    assert {it.key.kernel for it in Store().current_tunings()} == {"v1", "v2"}
    assert ["not in the past" in warnings()[0], "1 oldest" in warnings()[1]] == [True, True]


def test_an_import_says_what_it_skipped_and_why(exported, kogtune):
    assert kogtune("import", exported).stdout == "Imported 1 probe and 1 tuning.\n"
    assert kogtune("import", exported).stdout.splitlines() == [
        "Imported 0 probes and 0 tunings.",
        "Skipped 1 probe: the store already has a probe of the same hardware and driver.",
        "Skipped 1 tuning: the store already has the same measurement.",
    ]


@pytest.mark.parametrize("command", [("export",), ("report", "-o")])
def test_a_write_that_fails_leaves_the_old_file(tuning, kogtune, tmp_path, command):
    Store().add_tuning(tuning)
    (path := tmp_path / "out" / "file").parent.mkdir()
    path.write_text("yesterday's")
    with full_disk(512):
        result = kogtune(*command, path)
    assert (result.exit_code, "File too large" in result.stderr) == (1, True)
    assert [file.read_text() for file in path.parent.iterdir()] == ["yesterday's"]


def flags_of(shipped):
    kind = (shipped.key.quantization or "").partition("-")[0]
    quantize = ("--quantize", kind) if kind in ROUNDED_FORMATS else ()  # a shape has any other format already
    backend = () if shipped.key.backend == "hopper" else ("--backend", shipped.key.backend)
    return shipped.model_name, "--context", shipped.context, "--max-batch", shipped.key.max_batch, *quantize, *backend


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_a_shipped_tuning_is_used_until_there_is_a_local_one(plug_in, kogtune_json, db, card):
    plug_in(device := recorded.probe(card).device)
    shipped = [it for it in bundle.shipped_tunings() if json.loads(it.key.hardware) == json.loads(device.hardware.key)]
    assert len(shipped) >= 2
    for tuning in shipped:
        flags = flags_of(tuning)
        assert kogtune_json("lookup", *flags)["config"] == tuning.config
    assert not db.exists()
    Store().add_tuning(local := Tuning(tuning.key, tuning.config | {"backoff_ns": 128}, tuning.context, 2.0, 1.0, None))
    assert kogtune_json("lookup", *flags)["config"] == local.config
    assert kogtune_json("rollback", *flags)["config"] == tuning.config


@pytest.mark.parametrize(("change", "is_kept"), [({"backoff_ns": 128}, True), ({"retired": 1}, False)])
def test_a_local_tuning_of_an_older_kernel_beats_the_shipped_one_if_it_can_run(plug_in, kogtune_json, change, is_kept):
    plug_in(device := recorded.probe("h100").device)
    shipped = next(it for it in bundle.shipped_tunings() if it.key.hardware == device.hardware.key)
    local = Tuning(replace(shipped.key, kernel="older"), shipped.config | change, shipped.context, 2.0, 1.0, None)
    Store().add_tuning(local)
    found = kogtune_json("lookup", shipped.model_name, "--context", shipped.context)
    assert found["config"] == (local if is_kept else shipped).config


@pytest.mark.slow  # a kernel change fails it until the tunings are timed again on a GPU, which CI doesn't have
@pytest.mark.parametrize("card", ["h100", "h200"])
def test_the_shipped_tunings_are_for_todays_kernels(plug_in, kogtune_json, card):
    plug_in(device := recorded.probe(card).device)
    shipped = [it for it in bundle.shipped_tunings() if json.loads(it.key.hardware) == json.loads(device.hardware.key)]
    assert all(it.key.kernel.startswith(kernel_digest(it.key.backend)) for it in shipped)
    source = "tuned" if RELEASE == (3, 6) else "nearest"  # a version also names the Triton that timed it
    assert {kogtune_json("lookup", *flags_of(it))["source"] for it in shipped} == {source}


def test_the_shipped_tunings_pass_the_import_checks():
    assert import_from(bundle.SHIPPED, Store()).tunings == len(bundle.shipped_tunings())
