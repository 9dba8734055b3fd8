"""The values of a JSON schema's `format`, each with the keywords that enforce it.

A format that is in neither table, such as `password` or `int32`, is an annotation.
"""

from typing import Any

# llguidance allows the year 0, 29 February in any year, and a leap second in any minute.
_LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_REAL_DAY = rf"^([1-9]\d{{3}}-(0[13-9]|1|02-([01]|2[0-8]))|({_LEAP_YEAR})-02-29)"
_REAL_SECOND = r"\d\d:\d\d:[0-5]"
_UUID = r"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"

FORMATS: dict[str, dict[str, Any]] = {
    **{name: {"format": name} for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")},
    "date": {"format": "date", "pattern": _REAL_DAY},
    "time": {"format": "time", "pattern": f"^{_REAL_SECOND}"},
    "date-time": {"format": "date-time", "pattern": f"{_REAL_DAY}.*T{_REAL_SECOND}"},
    # These get a narrower format.
    **{name: {"format": "uri"} for name in ("uri-reference", "iri", "iri-reference")},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    # pydantic's own.
    **{f"uuid{version}": {"pattern": _UUID.format(version)} for version in range(1, 9)},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
UNSUPPORTED_FORMATS = {"regex", "json-pointer", "relative-json-pointer", "uri-template"}
