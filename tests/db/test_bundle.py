"""The columns of an export file. tests/fleet covers the `export` and `import` commands."""

import runpy
from dataclasses import asdict, dataclass, fields

from kogtune.db import bundle, records
from kogtune.db.records import Key


def test_an_old_export_is_still_read_after_the_key_gains_a_field(monkeypatch):
    @dataclass(frozen=True)
    class Extended(Key):
        rows_per_step: str = "1"

    expected = [Extended(**asdict(tuning.key)) for tuning in bundle.read(bundle.SHIPPED).tunings]
    monkeypatch.setattr(records, "Key", Extended)
    later_version = runpy.run_path(bundle.__file__)  # a fresh copy of the module, which sees the new Key
    assert [tuning.key for tuning in later_version["read"](bundle.SHIPPED).tunings] == expected != []


def test_an_export_has_a_column_for_every_field_of_the_key():
    """A field with no column would be dropped silently, and different keys would be imported as one."""
    assert {field.name for field in fields(Key)} <= set(bundle._COLUMNS[max(bundle._COLUMNS)])
