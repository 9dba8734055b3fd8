"""The report, and the changes that `probe` lists, tested with probes recorded on real cards."""

import re
from dataclasses import replace
from datetime import datetime
from html.parser import HTMLParser
from unittest.mock import create_autospec

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.db.bundle import SHIPPED
from kogtune.db.records import Dated, Key, Trial, Tuning
from kogtune.db.store import Store
from kogtune.probes import identity
from kogtune.probes.readings import Conditions
from kogtune.probes.results import Figure, Skipped
from kogtune.report import changes, charts, tunings
from kogtune.report.table import cell, legend
from tests.support import recorded
from tests.support.browsers import DESKTOP, PHONE

HOSTILE = """<script>alert("x")</script><img src=x onerror='y'> {{ 7 * 7 }} [bold]&amp;"""
H100 = recorded.probe("h100")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def fill_store(card="h100", name="shape:qwen3-0.6b", **changes):
    store, printed = Store(), recorded.probe_json(card)
    hardware = recorded.probe(card).device.hardware.key
    store.add_probe(hardware, None, printed["devices"][0] | changes)
    store.add_links(printed["links"])
    key = Key("sm_90", hardware, "{}", "bfloat16", "1k", "hopper", "v1")
    for width, protocol, speed in [(1, "a", 100.0), (2, "a", 150.0), (2, name, 153.0), (4, "a", None)]:
        store.add_trial(key, Trial({"width": width, "protocol": protocol}, 160, "ok" if speed else "hung", speed))
    store.add_tuning(Tuning(key, {"width": 2, "protocol": "a"}, 160, 150.0, None, None, name))
    store.add_tuning(Tuning(key, {"width": 2, "protocol": name}, 160, 153.0, 100.0, None, name))


@pytest.fixture
def page(kogtune_json, tmp_path):
    def write():
        assert kogtune_json("report", "-o", tmp_path / "page.html") == {"path": str(tmp_path / "page.html")}
        return Page(tmp_path / "page.html")

    return write


def test_the_page_shows_every_section_and_loads_no_external_asset(page):
    fill_store("h100")
    fill_store("h200")
    found = page()
    assert found.tags.count("svg") == 2 * 5
    parts = "H100", "H200", "Link matrix", "to each address", "Load latency", "two-level", "4 KiB", "+53.0%", "50.0%"
    assert [part for part in parts if part not in found.text] == []
    assert not {"script", "link", "img", "iframe"} & set(found.tags)
    assert all(value.startswith("#") for name, value in found.attributes if name in ("href", "src"))
    assert not re.search(r"url\(|@import", found.text)


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_in_a_browser_the_summary_comes_first_and_every_cell_can_be_seen(page, browser, kogtune_json, tmp_path, size):
    kogtune_json("import", SHIPPED)
    fill_store()
    page()
    browser.open((tmp_path / "page.html").as_uri(), size)
    assert browser.each("section", "it.id")[0] == "summary"
    own, *imported = browser.each("#summary tbody tr", "[...it.cells].map(cell => cell.textContent)")
    assert own[:2] + own[3:] == [H100.device.name, "shape:qwen3-0.6b", "153.0", "+53.0%", "tuned here"]
    assert {(row[0], row[-1]) for row in imported} == {(H100.device.name, "imported"), ("NVIDIA H200", "imported")}
    heading, section = browser.each("#tuning-2 h2")[0], browser["tuning-2"].text
    assert (imported[0][0] in heading, "ran on another host" in section, "Trials" in section) == (True, True, False)
    assert not browser.scrolls_sideways()
    assert (
        browser.each("table", "it.getBoundingClientRect().right <= innerWidth && it.offsetHeight > 0").count(False) == 0
    )
    assert browser.each("td", "it.getBoundingClientRect().right <= innerWidth").count(False) == 0


def test_a_batch_has_a_row_and_a_section_of_its_own(page):
    fill_store()
    [winner] = Store().current_tunings()
    Store().add_tuning(replace(winner, key=replace(winner.key, context_range="any", max_batch=8)))
    text = page().text
    assert (text.count("a batch of 8"), text.count("1k context")) == (2, 1)
    assert [len(summary.trials) for summary in tunings.summaries(Store())] == [0, 4]


def test_a_pin_and_its_release_are_listed_as_events_without_figures():
    fill_store()
    [winner] = Store().current_tunings()
    Store().add_tuning(winner.with_origin("pin", pinned=True))
    Store().add_tuning(winner.with_origin("release"))
    [summary] = tunings.summaries(Store())
    events = [row[1:3] for row in summary.history_table().rows]
    assert events[:3] == [("pin released", ""), ("pinned", ""), ("tuned here", "protocol=shape:qwen3-0.6b")]


def test_the_number_of_store_reads_does_not_grow_with_the_keys(page, monkeypatch):
    fill_store()
    monkeypatch.setattr(Store, "_reading", reading := create_autospec(Store._reading, side_effect=Store._reading))
    page()
    once, [winner] = reading.call_count, Store().current_tunings()
    Store().import_rows([], [replace(winner, key=replace(winner.key, kernel=str(it))) for it in range(20)])
    reading.reset_mock()
    page()
    assert reading.call_count == once


def test_names_are_escaped_in_the_page(page):
    fill_store(name=HOSTILE, driver=HOSTILE)
    Store().add_probe("h", None, replace(H100, device=replace(H100.device, name=HOSTILE, uuid="other")).to_json())
    found = page()
    assert found.text.count(HOSTILE) >= 5
    assert not {"script", "img"} & set(found.tags)
    assert not [name for name, _ in found.attributes if name.startswith("on")]


def test_names_are_not_read_as_markup_in_the_terminal(kogtune, monkeypatch):
    cpu = replace(identity.identify("cpu"), name=HOSTILE, driver=HOSTILE)
    monkeypatch.setattr(identity, "host_devices", lambda: [cpu])
    assert kogtune("probe", "--quick").stdout.count(HOSTILE) == 2


def test_failed_probes_show_their_reasons_and_an_unreadable_record_is_skipped(page):
    names = "bandwidth", "locality", "latency", "sync", "exchange", "launch"
    fill_store(**{name: {"reason": f"failed: no {name}"} for name in names})
    Store().add_probe("h", None, {"uuid": "from a later version"})
    text = page().text
    assert all(f"failed: no {name}" in text for name in names)


def test_a_real_tuning_on_this_host_is_reported_under_its_name(kogtune_json, page, model, trials_in_process):
    kogtune_json("tune", model("tiny"), "--trials", "1", "--device", "cpu")
    text = page().text
    assert all(words in text for words in (str(model("tiny")), "fork-join", "threads"))


def test_an_empty_store_or_a_bad_output_path_is_refused_and_changes_no_file(kogtune, db, tmp_path):
    def refusal(output):
        result = kogtune("report", "-o", output)
        assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
        return result.stderr

    (earlier := tmp_path / "page.html").write_text("kept")
    assert "kogtune probe" in refusal(earlier)
    assert (earlier.read_text(), db.exists()) == ("kept", False)
    fill_store()
    before = db.read_bytes()
    assert "the store itself" in refusal(db)
    assert db.read_bytes() == before
    assert "No such file" in refusal(tmp_path / "missing" / "page.html")
    assert "Is a directory" in refusal(tmp_path)


def test_an_effect_counts_only_trials_that_differ_in_nothing_else():
    rows = (1, 1, 1, 100.0), (2, 1, 1, 110.0), (2, 2, 1, 220.0), (3, 3, 2, 900.0), (2, 1, 3, None)
    trials = [Trial(dict(zip("abc", row, strict=True)), 8, "ok", speed) for *row, speed in rows]
    assert [(it.parameter, round(it.gain, 3), it.comparisons) for it in tunings.effects(trials)] == [
        ("b", 1.0, 1),
        ("a", 0.1, 1),
    ]


@given(st.lists(st.tuples(st.integers(1, 2**21), st.floats(0.01, 1e6)), min_size=1), st.booleans(), st.booleans())
def test_every_point_of_a_chart_lies_inside_its_plot(points, is_log, from_zero):
    drawn = charts.chart("", "", [charts.Series("", points)], str if is_log else None, from_zero)
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in drawn.series[0].points)
    assert 2 <= len(drawn.y_ticks) <= 8


def test_a_disturbed_figure_gets_a_star_and_unknown_conditions_are_labelled():
    quiet, shared = Conditions(1980, 2619, 40, False, 1), Conditions(1410, 2619, 40, False, 2)
    assert (cell(Figure(1.5, 0.02, quiet), 1), cell(Figure(1.5, 0.02, shared), 1)) == ("1.5 (2.0%)", "1.5* (2.0%)")
    assert "SM clock 1,410 to 1,980 MHz; memory clock 2,619 MHz; * throttled, or shared" in legend([quiet, shared])
    assert "no other process" in legend([quiet])
    assert "throttling unknown; other processes unknown" in legend([Conditions(1980)])


def changed(device=H100.device, **found):
    now = replace(H100, device=device, found=replace(H100.found, **found))
    return {change.what: change.now for change in changes.of_device(Dated(datetime(2026, 1, 1), H100), now).found}


def test_only_a_difference_beyond_the_noise_is_a_change():
    bandwidth = H100.found.bandwidth
    assert changed() == changed(sync=H100.found.sync[:3]) == {}
    assert changed(bandwidth=replace(bandwidth, read_gb_per_s=0.99 * bandwidth.read_gb_per_s)) == {}
    assert changed(bandwidth=replace(bandwidth, read_gb_per_s=2900.0, spread=0.2)) == {}
    assert changed(bandwidth=replace(bandwidth, read_gb_per_s=2900.0)) == {"read bandwidth, GB/s": 2900.0}
    assert changed(replace(H100.device, driver="600")) == {"driver": "600"}
    assert changed(latency=Skipped("failed: no memory")) == {"the latency probe": "failed: no memory"}
