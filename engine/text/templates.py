"""Reads a chat template from a file, and renders one for a model that has no tokenizer of transformers'."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kogtune.engine.errors import KogtuneError, first_line

_MAX_CHARACTERS = 1 << 20
_SAMPLE = "a sample message"


def read_template(file: str | os.PathLike[str]) -> str:
    """Return a file's Jinja source. Raise unless it can render a chat."""
    from jinja2 import TemplateError, TemplateSyntaxError

    try:
        with Path(os.path.expanduser(file)).open(encoding="utf-8-sig") as opened:
            source = opened.read(_MAX_CHARACTERS + 1)
    except (OSError, ValueError, TypeError) as error:
        cause = "save it as UTF-8" if isinstance(error, UnicodeError) else getattr(error, "strerror", error)
        raise KogtuneError(f"can't read the chat template {str(file)!r:.200} ({cause})") from None
    if len(source) > _MAX_CHARACTERS:
        raise KogtuneError(f"the chat template {file} is longer than the limit of {_MAX_CHARACTERS:,} characters")
    if Path(file).suffix == ".json":
        raise KogtuneError(f"the chat template {file} is JSON; save the template's Jinja source as a file of its own")
    try:
        text = render(source, [{"role": "user", "content": _SAMPLE}])
    except TemplateSyntaxError as error:
        raise KogtuneError(f"the chat template {file} has an error on line {error.lineno}: {error.message}") from None
    except Exception as error:  # a template may raise anything
        if type(error) is TemplateError:  # its own `raise_exception`: it wants other messages than the sample
            return source
        raise KogtuneError(f"the chat template {file} fails on a simple chat: {first_line(error)}") from None
    if _SAMPLE not in text:
        raise KogtuneError(f"the chat template {file} doesn't write the `content` of its `messages`")
    return source


def render(
    source: str, messages: Sequence[Mapping[str, Any]], continue_final_message: bool = False, **variables: Any
) -> str:
    """Apply a template as transformers does, with no special tokens."""
    from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

    rendered = render_jinja_template(
        [[dict(message) for message in messages]],
        chat_template=source,
        add_generation_prompt=not continue_final_message,
        continue_final_message=continue_final_message,
        **{"bos_token": "", "eos_token": "", **variables},
    )
    return str(rendered[0][0])  # it returns the texts, and the spans that an assistant wrote


@contextmanager
def refusing_messages() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template may raise anything
        raise KogtuneError(f"the chat template refused the messages: {first_line(error)}") from error
