import logging
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_model, with_store
from kogtune.cli.output import print_json

if TYPE_CHECKING:
    from kogtune.db.store import Store
    from kogtune.engine.target import Options

log = logging.getLogger("kogtune")


@click.command()
@with_model
@click.argument("prompt")
@click.option("--max-tokens", type=int, default=256, show_default=True, metavar="N", help="The longest reply.")
@click.option("--temperature", type=float, default=0.0, show_default=True, metavar="T", help="0 is greedy.")
@click.option("--seed", type=int, metavar="N", help="Make sampling repeatable.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, with no chat template.")
@with_store
def generate(
    options: "Options",
    prompt: str,
    max_tokens: int,
    temperature: float,
    seed: int | None,
    raw: bool,
    store: "Store",
    as_json: bool,
) -> None:
    """Stream MODEL's reply to PROMPT."""
    from kogtune.engine.decoder import Decoder
    from kogtune.engine.marks import loading
    from kogtune.engine.request import make_request
    from kogtune.engine.target import resolve

    with loading(store.folder):
        target = resolve(options)
        chat = not raw and target.tokenizer.has_chat_template
        if not raw and not chat:
            log.warning("%s has no chat template, so it will continue the prompt as plain text.", target.source.name)
        content = [{"role": "user", "content": prompt}] if chat else prompt
        make_request(target, content, max_tokens, temperature, seed, frozenset())  # refuse it before loading weights
        engine = Decoder(target, store)

    with engine.stream(content, max_tokens, temperature, seed) as stream:
        for piece in stream:
            if not as_json:
                click.echo(piece, nl=False)
        reply = stream.reply()
    if as_json:
        print_json(asdict(reply) | {"backend": engine.backend, "devices": engine.devices})
        return
    click.echo()
    speed = f" at {reply.tokens_per_s:,.1f} tokens/s" if reply.tokens_per_s else ""
    log.info("%d tokens%s (%s backend, %s config).", len(reply.token_ids), speed, engine.backend, reply.config_source)
