"""What an operator asks of the daemon: a TOML file, with flags on top."""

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

_MAX_BYTES = 1 << 20


def _duration(value: object) -> object:
    return seconds(value) if isinstance(value, str) else value


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def _named(value: object) -> object:
    return {"model": value} if isinstance(value, str) else value


_Seconds = Annotated[float, BeforeValidator(_duration), Field(gt=0, le=1e10)]
_Context = Annotated[int, Field(ge=4, le=1 << 30)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)


class Model(_Table):
    model: Annotated[str, Field(min_length=1)]
    device: str | None = None
    devices: Annotated[str | None, BeforeValidator(_joined)] = None
    backend: Literal["hopper", "portable", "torch"] | None = None
    dtype: Literal["bfloat16", "float16", "float32", "bf16", "fp16", "fp32"] | None = None
    max_context: _Context | None = None
    contexts: list[_Context] = Field(default_factory=list)  # empty for the one that `tune` takes
    _beside: Path | None = None  # the folder of the file that named it

    def located(self) -> "Model":
        """A folder is looked for beside the file first, as a service's own working folder means nothing."""
        if self._beside and os.path.isdir(folder := os.path.normpath(self._beside / self.model)):
            return self.model_copy(update={"model": folder})
        return self

    @field_validator("device", "devices")
    @classmethod
    def _are_devices(cls, names: str | None) -> str | None:
        for name in () if names is None else names.split(","):
            if not re.fullmatch(r"cpu|cuda|(cuda:)?\d{1,9}", name.strip()):
                cure = "the daemon doesn't choose devices" if name == "auto" else "use cpu, cuda or cuda:N"
                raise ValueError(f"{name!r} is not a device; {cure}")
        return names

    @model_validator(mode="after")
    def _is_in_one_place(self) -> "Model":
        if self.device and self.devices:
            raise ValueError("devices can't go with device; leave one out")
        return self


class Settings(_Table):
    models: list[Annotated[Model, BeforeValidator(_named)]] = Field(default_factory=list, max_length=256)
    trials: Annotated[int, Field(ge=1)] = 60
    budget: _Seconds = 120.0
    max_age: _Seconds = 30 * 86400.0
    quiet: _Seconds = 10.0  # for how long an engine must have had no request
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None

    def located(self) -> "Settings":
        """With its models' folders as they are now. One may be mounted or downloaded after the daemon has started."""
        return self.model_copy(update={"models": [model.located() for model in self.models]})


def load(file: str | None, models: Sequence[Mapping[str, Any]], flags: Mapping[str, Any]) -> Settings:
    """Flags that are None weren't given. `models` come on top of the file's."""
    given = _checked({"models": [_given(model) for model in models], **_given(flags)}, "the command line")
    if file is None:
        return given
    path = Path(os.path.expanduser(file))
    filed = _checked(_parsed(path), str(path))
    for model in filed.models:
        model._beside = path.absolute().parent
    return filed.model_copy(update=_given(flags) | {"models": filed.models + given.models}).located()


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
        raise KogtuneError(f"{path} is not UTF-8; save it as that") from None
    except (ValueError, RecursionError) as error:
        raise KogtuneError(f"{path} is not valid TOML: {error}") from None


def _checked(values: dict[str, Any], source: str) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda it: it["type"] != "extra_forbidden")  # a typo also leaves one missing
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])[1:]
    if fault["type"] == "extra_forbidden":
        known = list((Model if len(fault["loc"]) > 1 else Settings).model_fields)
        close = get_close_matches(str(fault["loc"][-1]), known, 1)
        cure = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
        raise KogtuneError(f"{source} has the unknown key {name!r:.80}; {cure}")
    if fault["type"] == "missing":
        raise KogtuneError(f"{source} lacks {name}")
    if fault["type"] == "value_error":
        raise KogtuneError(f"{source} has a bad {name}: {fault['ctx']['error']}")
    wanted = "input should be a name or a table" if fault["type"] == "model_type" else fault["msg"].lower()
    raise KogtuneError(f"{source} has a bad {name}, {fault['input']!r:.80}: {wanted}")
