"""`kogtune serve`."""

import gc
import logging
import sys
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import seconds, with_chat_template, with_max_batch, with_model, with_speculation, with_store
from kogtune.cli.output import print_json

if TYPE_CHECKING:
    from kogtune.db.store import Store
    from kogtune.engine.loader.target import Options

log = logging.getLogger("kogtune")

# The event loop and the scheduler give up the GIL at every write and poll. While a tokenizer thread runs Python, each
# waits this long to get it back, and the default of 5 ms adds up to a visible pause in the streams.
_GIL_SWITCH_S = 0.0005


class _Configured(click.Command):
    """Takes its defaults from --config, so that flags override the file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        if isinstance(file := given.get("config"), str):
            from kogtune.daemon.settings import server_defaults

            ctx.default_map = server_defaults(file, model if isinstance(model := given.get("model"), str) else None)
        return super().parse_args(ctx, args)


@click.command(cls=_Configured)
@with_model
@with_max_batch(8)
@with_speculation("auto")
@with_chat_template
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, metavar="N", help="0 takes a free one."
)
@click.option(
    "--api-key", envvar="KOGTUNE_API_KEY", metavar="KEY", help="Require this key.  [default: $KOGTUNE_API_KEY]"
)
@click.option(
    "--name", "names", multiple=True, metavar="NAME", help="What clients call the model; repeatable.  [default: MODEL]"
)
@click.option("--separate-reasoning", is_flag=True, help="Give a chat completion's thoughts in reasoning_content.")
@click.option(
    "--queue",
    type=click.IntRange(min=0),
    default=64,
    show_default=True,
    metavar="N",
    help="How many requests may wait behind a full batch.",
)
@click.option(
    "--drain",
    type=seconds,
    default="5s",
    show_default=True,
    metavar="TIME",
    help="How long requests have to finish after SIGTERM.",
)
@click.option("--log-requests", is_flag=True, help="Log a line of JSON for each request, without its text.")
@click.option("--config", metavar="FILE", expose_value=False, help="The daemon's TOML file, for MODEL and the options.")
@with_store
def serve(
    options: "Options",
    host: str,
    port: int,
    api_key: str | None,
    names: tuple[str, ...],
    separate_reasoning: bool,
    queue: int,
    drain: float,
    log_requests: bool,
    store: "Store",
    as_json: bool,
) -> None:
    """Serve MODEL through OpenAI's and Anthropic's protocols, with a playground at /."""
    if api_key is not None and not ((api_key := api_key.strip()) and api_key.isascii() and api_key.isprintable()):
        raise click.UsageError("the API key must be printable ASCII, and not empty")
    from kogtune.engine.loader.target import resolve
    from kogtune.engine.runtime.core import EngineCore
    from kogtune.engine.tuning.device_locks import loading
    from kogtune.server.async_engine import AsyncEngine
    from kogtune.server.running import Server, bind, is_loopback, url_of

    with bind(host, port) as bound:
        if not api_key and not is_loopback(bound):
            log.warning("Anyone who can reach %s can use the model; set --api-key.", url_of(bound))
        with loading(store.folder):
            engine = AsyncEngine(EngineCore(resolve(options), store), names, queue, separate_reasoning)
        engine.core.target.source.grammars.warm_up()
        name = engine.inputs.names[0]

        def announce() -> None:
            if as_json:
                print_json({"url": url_of(bound), "model": name, **engine.setup})
            else:
                model = f"{name} ({engine.quantization})" if engine.quantization else name
                click.echo(f"Serving {model} at {url_of(bound)}/v1, with a playground at {url_of(bound)}/")

        server = Server(engine, api_key, drain, log_requests)
        gc.freeze()  # a full collection over torch's and transformers' objects would stall a reply
        sys.setswitchinterval(_GIL_SWITCH_S)
        server.run_on(bound, announce)
