"""`kogtune generate`."""

import json
import logging
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from kogtune.cli.options import with_chat_template, with_model, with_speculation, with_store
from kogtune.cli.output import print_json
from kogtune.engine.errors import KogtuneError, first_line

if TYPE_CHECKING:
    from kogtune.db.store import Store
    from kogtune.engine.loader.target import Options
    from kogtune.engine.sampling.logprobs import TokenLogprobs
    from kogtune.engine.structured.constraints import Constraint
    from kogtune.engine.text.tokenizer import Tokenizer

log = logging.getLogger("kogtune")

_MAX_SCHEMA_BYTES = 16 << 20  # leaves room for indentation and UTF-16; the schema itself has a lower limit


def temperature_or_auto(text: str) -> float | None:
    return None if text == "auto" else float(text)


@click.command()
@with_model
@with_speculation()
@with_chat_template
@click.argument("prompt")
@click.option("--max-tokens", type=int, default=256, show_default=True, metavar="N", help="The longest reply.")
@click.option(
    "--temperature",
    type=temperature_or_auto,
    default="0",
    show_default=True,
    metavar="T",
    help="0 is greedy, and auto is the checkpoint's.",
)
@click.option("--top-k", type=int, metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")
@click.option("--top-p", type=float, metavar="P", help="Keep the likeliest that make up P of the probability.")
@click.option("--min-p", type=float, metavar="P", help="Keep those P times as likely as the best, or more.")
@click.option("--presence-penalty", type=float, metavar="X", help="Lower the logits of tokens already written.")
@click.option("--frequency-penalty", type=float, metavar="X", help="Lower them again for each time they were written.")
@click.option("--repetition-penalty", type=float, metavar="X", help="Scale down the prompt's and reply's tokens.")
@click.option("--min-tokens", type=int, metavar="N", help="Allow no end token before N tokens.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End the reply before TEXT. May be repeated.")
@click.option("--schema", type=click.File("rb"), metavar="FILE", help="A JSON schema that the reply must match.")
@click.option("--logprobs", type=int, metavar="N", help="Show each token's log-probability, and N alternatives.")
@click.option("--seed", type=int, metavar="N", help="Make sampling repeatable.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, with no chat template.")
@with_store
def generate(
    options: "Options",
    prompt: str,
    max_tokens: int,
    stop: tuple[str, ...],
    schema: BinaryIO | None,
    raw: bool,
    store: "Store",
    as_json: bool,
    **sampling: Any,
) -> None:
    """Stream MODEL's reply to PROMPT.

    --top-k, --top-p and --min-p default to the checkpoint's generation config, and apply above a temperature of 0.
    """
    from kogtune.engine.loader.target import resolve
    from kogtune.engine.runtime.core import EngineCore
    from kogtune.engine.runtime.request import make_request, warn_of_unused_filters
    from kogtune.engine.runtime.stream import Stream
    from kogtune.engine.sampling.params import SamplingParams
    from kogtune.engine.tuning.device_locks import loading

    make = partial(make_request, constraint=_read_schema(schema) if schema else None)
    with loading(store.folder):
        target = resolve(options)
        chat = not raw and target.tokenizer.has_chat_template
        if not raw and not chat:
            log.warning("%s has no chat template, so it will continue the prompt as plain text.", target.source.name)
        content = [{"role": "user", "content": prompt}] if chat else prompt
        params = SamplingParams(**sampling)
        make(target, content, max_tokens, params)  # refuse a bad prompt or schema before the weights load
        core = EngineCore(target, store)

    warn_of_unused_filters(params)
    with Stream(core, make(core.target, content, max_tokens, params), stop) as stream:
        for piece in stream:
            if not as_json:
                click.echo(piece, nl=False)
        reply = stream.reply()
    backend, tokenizer = core.backend.name, core.target.tokenizer
    logprobs = None if reply.logprobs is None else [_described(scored, tokenizer) for scored in reply.logprobs]
    if as_json:
        placed = {"devices": core.target.placement.addresses, "quantization": core.target.key(1).quantization}
        print_json(asdict(reply) | {"backend": backend, "logprobs": logprobs} | placed)
        return
    click.echo()
    for token in logprobs or ():
        columns = (f"{it['logprob']:8.3f} {it['text']!r:<14}" for it in (token, *token["top"]))
        click.echo(" ".join(columns).rstrip())
    if schema and reply.finish_reason == "length":
        log.warning("The reply was cut short, so its JSON may be incomplete; raise --max-tokens.")
    speed = f" at {reply.tokens_per_s:,.1f} tokens/s" if reply.tokens_per_s else ""
    steps = f" in {reply.steps} steps" if core.target.placement.has_drafts else ""
    log.info("%d tokens%s (%s backend, %s config).", len(reply.token_ids), steps + speed, backend, reply.config_source)


def _read_schema(file: BinaryIO) -> "Constraint":
    from kogtune.engine.structured.constraints import Constraint

    if len(data := file.read(_MAX_SCHEMA_BYTES + 1)) > _MAX_SCHEMA_BYTES:
        raise KogtuneError(f"{file.name} is larger than {_MAX_SCHEMA_BYTES >> 20} MiB, so it isn't a usable schema")
    try:
        schema = json.loads(data)  # given bytes, json handles BOMs and UTF-16
    except (ValueError, RecursionError) as error:
        raise KogtuneError(f"can't read {file.name} as JSON: {first_line(error)}") from None
    return Constraint.json_schema(schema)


def _described(scored: "TokenLogprobs", tokenizer: "Tokenizer") -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"id": token, "text": tokenizer.spell([token]), "logprob": logprob}

    return entry(scored.id, scored.logprob) | {"top": [entry(*alternative) for alternative in scored.top]}
