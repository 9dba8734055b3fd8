"""The shared folder's files, and what `kogtune fleet` and the report make of them."""

import json
import os
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kogtune.db.store import Store
from kogtune.fleet import shared_folder
from kogtune.fleet.overview import overview
from kogtune.fleet.shared_folder import SharedFolder
from kogtune.report.fleet import fleet_tables
from tests.support.fleets import report, tuning

GOOD = report("a", tuning(8, 0), 3000)
TEXT = GOOD.model_dump_json(indent=1)


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "fleet").mkdir()
    return SharedFolder(path)


def contents(folder):
    return [seen.content for seen in folder.read()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_reads_back_as_it_was_written(folder, encoding):
    (folder.path / GOOD.file_name).write_text(TEXT, encoding, newline="\r\n")
    [found] = contents(folder)
    assert (found, found.models[0].tuning.measured_at) == (GOOD, GOOD.models[0].tuning.measured_at)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT[:200], "half written"),
        ("", "half written"),
        ("[" * 100_000, "recursion"),
        (TEXT.replace('"format": 1', '"format": 2'), "newer kogtune"),
        (TEXT.replace("100.0", "-1"), "a speed of -1"),
        (TEXT.replace('"measured_at": "2026-01-01T00:00:00', '"measured_at": "2026-01-01T00:00:00Z'), "time zone"),
        (TEXT.replace('"measured_at": "2026', '"measured_at": "2926'), "not in the past"),
        (TEXT.replace('"id": "a"', '"id": "b"'), "a copy of b.host.json"),
        (TEXT + " " * shared_folder.MAX_BYTES, "at most 4 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_warns_once_and_its_last_good_content_stays(folder, warnings, text, cause):
    folder.write(GOOD)
    before = folder.read()
    (folder.path / GOOD.file_name).write_text(text)
    assert folder.read() == folder.read() == before
    [warning] = warnings()
    assert cause in warning and GOOD.file_name in warning
    assert contents(SharedFolder(folder.path)) == []


def test_other_files_are_ignored_and_a_removed_report_is_forgotten(folder, warnings):
    for name in ("notes.txt", "._a.host.json", ".a.draft"):
        (folder.path / name).write_text("?")
    os.mkfifo(folder.path / "pipe.host.json")
    folder.write(GOOD)
    assert (contents(folder), len(warnings())) == ([GOOD], 1)
    (folder.path / GOOD.file_name).unlink()
    assert contents(folder) == []


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from([None, True, -1, 1e300, 10**30, "", "\x1b[2J", "\ud800", [], {}, [[]]]))
def test_no_value_in_a_report_raises_or_reaches_a_terminal_raw(folder, data, value):
    holder = content = json.loads(TEXT)
    while True:
        name = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not isinstance(holder[name], dict | list) or not holder[name] or not data.draw(st.integers(0, 5)):
            break
        holder = holder[name]
    holder[name] = value
    with suppress(FileNotFoundError):
        (folder.path / GOOD.file_name).unlink()
    (folder.path / GOOD.file_name).write_text(json.dumps(content))
    tables = fleet_tables(overview(SharedFolder(folder.path)))
    assert all(cell.isprintable() for table in tables for row in table.rows for cell in row)


def test_the_fleet_shows_who_is_untuned_and_which_card_is_slow(folder, kogtune, kogtune_json, tmp_path):
    for host in (
        GOOD,
        report("b", tuning(8, 0, tokens_per_s=98.0), 2950),
        report("c", tuning(8, 0, tokens_per_s=80.0), 2400),
        report("d", tuning(4, 0, tokens_per_s=50.0), 1000, hardware="another"),
        report("e").model_copy(update={"host": "<e>"}),
    ):
        folder.write(host)
    found = kogtune_json("fleet", folder.path)
    assert [host["id"] for host in found["hosts"]] == list("abcde")
    slow = [(it["id"], it["measure"], round(it["share"], 2)) for it in found["slow"]]
    assert slow == [("c", "read bandwidth", 0.81), ("c", "it", 0.81)]
    assert "Untuned: <e>." in kogtune("fleet", folder.path).stdout
    kogtune_json("report", "--share", folder.path, "-o", page := tmp_path / "page.html")
    assert "Untuned: &lt;e&gt;." in page.read_text() and not Store().exists()


def test_a_missing_or_crowded_folder_is_refused(folder, refused, monkeypatch):
    assert "is not a folder" in refused("fleet", folder.path / "unmounted")
    assert "is not a folder" in refused("daemon", "--once", "--share", folder.path / "unmounted")
    assert "set share too" in refused("daemon", "--once", "--follow")
    folder.write(GOOD)
    monkeypatch.setattr(shared_folder, "MAX_FILES", 0)
    assert "over 0 reports" in refused("fleet", folder.path)
