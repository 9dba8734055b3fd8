"""Reads and validates the settings of the daemon and the server: one TOML file, which flags override."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from kogtune.durations import seconds
from kogtune.engine.errors import KogtuneError
from kogtune.engine.tuning.usage_reports import findable_name
from kogtune.kernels.paging import MAX_BATCH

_MAX_BYTES = 1 << 20


def _duration(value: object) -> object:
    return seconds(value) if isinstance(value, str) else value


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def _named(value: object) -> object:
    return {"model": value} if isinstance(value, str) else value


_Seconds = Annotated[float, BeforeValidator(_duration), Field(gt=0, le=1e10)]
_Name = Annotated[str, Field(min_length=1)]
_Context = Annotated[int, Field(ge=4, le=1 << 30)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)


class Model(_Table):
    """One entry of `models`."""

    model: _Name
    device: str | None = None
    devices: Annotated[str | None, BeforeValidator(_joined)] = None
    backend: Literal["hopper", "portable", "torch"] | None = None
    dtype: Literal["bfloat16", "float16", "float32", "bf16", "fp16", "fp32"] | None = None
    quantize: Literal["fp8", "int4"] | None = None
    revision: _Name | None = None
    max_context: _Context | None = None
    max_batch: Annotated[int, Field(ge=1, le=MAX_BATCH)] = 1
    contexts: list[_Context] = Field(default_factory=list)  # empty for the default of `kogtune tune`
    _config_folder: Path | None = None  # where the settings file is, if this entry came from one

    def with_resolved_paths(self) -> "Model":
        """Return this entry with an absolute path, if `model` names a folder relative to the settings file.

        That folder is tried first, because a service's working directory is arbitrary.
        """
        if self._config_folder and os.path.isdir(folder := os.path.normpath(self._config_folder / self.model)):
            return self.model_copy(update={"model": folder})
        return self

    @field_validator("device", "devices")
    @classmethod
    def _are_devices(cls, names: str | None) -> str | None:
        for name in () if names is None else names.split(","):
            if not re.fullmatch(r"cpu|cuda|(cuda:)?\d{1,9}", name.strip()):
                advice = "the daemon doesn't choose devices" if name == "auto" else "use cpu, cuda or cuda:N"
                raise ValueError(f"{name!r} is not a device; {advice}")
        return names

    @model_validator(mode="after")
    def _is_in_one_place(self) -> "Model":
        if self.device and self.devices:
            raise ValueError("devices can't go with device; leave one out")
        return self

    @model_validator(mode="after")
    def _has_one_context_for_a_batch(self) -> "Model":
        if self.max_batch > 1 and len(self.contexts) > 1:
            raise ValueError("a max_batch above 1 has one config for all contexts; list only one")
        return self


class Serve(_Table):
    """The table `serve`, whose keys are options of `kogtune serve`. One that is None keeps the option's default."""

    host: _Name | None = None
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    names: list[_Name] | None = None
    queue: Annotated[int, Field(ge=0)] | None = None
    speculate: _Name | None = None
    chat_template: _Name | None = None
    separate_reasoning: bool | None = None
    log_requests: bool | None = None
    drain: _Seconds | None = None


class Settings(_Table):
    """The whole settings file. docs/daemon.md describes each key."""

    models: list[Annotated[Model, BeforeValidator(_named)]] = Field(default_factory=list, max_length=256)
    trials: Annotated[int, Field(ge=1)] | None = None
    budget: _Seconds = 120.0
    max_age: _Seconds = 30 * 86400.0
    quiet: _Seconds = 10.0  # how long engines must have had no request before a job starts
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    metrics_host: _Name = "127.0.0.1"
    share: _Name | None = None  # the fleet's folder
    follow: bool = False  # whether to leave every search to other hosts
    share_timeout: _Seconds = 120.0  # how long a searching host may be silent before another takes over
    serve: Serve = Serve()

    def with_resolved_paths(self) -> "Settings":
        """Resolve the models' folders again, as one may be mounted or downloaded after the daemon has started."""
        return self.model_copy(update={"models": [model.with_resolved_paths() for model in self.models]})


def load(file: str | None, models: Sequence[Mapping[str, Any]], flags: Mapping[str, Any]) -> Settings:
    """Read `file`, override it with the `flags` that aren't None, and append the command line's `models`."""
    given = _checked({"models": [_given(model) for model in models], **_given(flags)}, "the command line")
    settings = given
    if file is not None:
        filed = _from_file(Path(os.path.expanduser(file)))
        settings = filed.model_copy(update=_given(flags) | {"models": filed.models + given.models})
    if settings.follow and settings.share is None:
        raise KogtuneError("follow needs a folder to take tunings from; set share too")
    return settings.with_resolved_paths()


def server_defaults(file: str, model: str | None) -> dict[str, Any]:
    """Return the options that `file` gives a server of `model`, or of the file's only model if that is None."""
    settings = load(file, [], {})
    names = list(dict.fromkeys(entry.model for entry in settings.models))
    listed = ", ".join(names) or "none"
    if model is None and len(names) != 1:
        raise KogtuneError(f"name the MODEL to serve; {file} lists {listed}")
    entries = [it for it in settings.models if model is None or findable_name(it.model) == findable_name(model)]
    if names and not entries:
        raise KogtuneError(f"{file} doesn't list {model}, only {listed}")
    defaults = settings.serve.model_dump(exclude_none=True)
    return defaults | (entries[0].model_dump(exclude_unset=True, exclude={"contexts"}) if entries else {})


def _from_file(path: Path) -> Settings:
    """Read the file. Its relative paths start at its folder, because a service's working directory is arbitrary."""
    filed, folder = _checked(_parsed(path), str(path)), path.absolute().parent
    for model in filed.models:
        model._config_folder = folder

    def beside(name: str | None) -> str | None:
        return name and str(folder / os.path.expanduser(name))

    serve = filed.serve.model_copy(update={"chat_template": beside(filed.serve.chat_template)})
    return filed.model_copy(update={"share": beside(filed.share), "serve": serve})


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _parsed(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if len(content := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise KogtuneError(f"{path} is larger than 1 MiB; name a TOML file of settings")
        is_utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")  # what Windows PowerShell writes
        return tomllib.loads(content.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise KogtuneError(f"can't read {path}: {error.strerror}") from None
    except UnicodeError:
        raise KogtuneError(f"{path} is not UTF-8; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise KogtuneError(f"{path} is not valid TOML: {error}") from None


def _checked(values: dict[str, Any], source: str) -> Settings:
    """Validate `values`, or raise a one-line error that names `source` and the bad key."""
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        # Report an unknown key first, because a misspelt key is also a missing one.
        fault = min(error.errors(), key=lambda it: it["type"] != "extra_forbidden")
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])[1:]
    if fault["type"] == "extra_forbidden":
        table = Settings if len(fault["loc"]) == 1 else Serve if fault["loc"][0] == "serve" else Model
        known = list(table.model_fields)
        close = get_close_matches(str(fault["loc"][-1]), known, 1)
        advice = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
        raise KogtuneError(f"{source} has the unknown key {name!r:.80}; {advice}")
    if fault["type"] == "missing":
        raise KogtuneError(f"{source} lacks {name}")
    if fault["type"] == "value_error":
        raise KogtuneError(f"{source} has a bad {name}: {fault['ctx']['error']}")
    wanted = fault["msg"].lower()
    if fault["type"] == "model_type":
        wanted = "input should be a table" if name == "serve" else "input should be a name or a table"
    raise KogtuneError(f"{source} has a bad {name}, {fault['input']!r:.80}: {wanted}")
