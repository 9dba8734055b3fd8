"""`kogtune generate`."""

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from kogtune.cli.options import with_model, with_store
from kogtune.cli.output import print_json

if TYPE_CHECKING:
    from kogtune.db.store import Store
    from kogtune.engine.loader.target import Options

log = logging.getLogger("kogtune")


def temperature_or_auto(text: str) -> float | None:
    return None if text == "auto" else float(text)


@click.command()
@with_model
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
@click.option("--seed", type=int, metavar="N", help="Make sampling repeatable.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, with no chat template.")
@with_store
def generate(
    options: "Options", prompt: str, max_tokens: int, raw: bool, store: "Store", as_json: bool, **sampling: Any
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

    with loading(store.folder):
        target = resolve(options)
        chat = not raw and target.tokenizer.has_chat_template
        if not raw and not chat:
            log.warning("%s has no chat template, so it will continue the prompt as plain text.", target.source.name)
        content = [{"role": "user", "content": prompt}] if chat else prompt
        params = SamplingParams(**sampling)
        make_request(target, content, max_tokens, params)  # refuse a bad prompt before the weights load
        core = EngineCore(target, store)

    warn_of_unused_filters(params)
    with Stream(core, make_request(core.target, content, max_tokens, params)) as stream:
        for piece in stream:
            if not as_json:
                click.echo(piece, nl=False)
        reply = stream.reply()
    backend = core.backend.name
    if as_json:
        placed = {"devices": core.target.placement.addresses, "quantization": core.target.key(1).quantization}
        print_json(asdict(reply) | {"backend": backend} | placed)
        return
    click.echo()
    speed = f" at {reply.tokens_per_s:,.1f} tokens/s" if reply.tokens_per_s else ""
    log.info("%d tokens%s (%s backend, %s config).", len(reply.token_ids), speed, backend, reply.config_source)
