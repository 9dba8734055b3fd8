"""Decorators that add the options shared by several commands."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from kogtune import durations
from kogtune.kernels.formats import ROUNDED_FORMATS

if TYPE_CHECKING:
    from kogtune.engine.loader.target import Options

Command = Callable[..., None]

_PLACEMENT_OPTIONS = "device", "devices", "backend", "dtype", "quantize", "max_context", "revision"
_USUAL_LINK_US, _LONGEST_LINK_US = 2.0, 1000


def with_store(command: Command) -> Command:
    """Add --db and --json. The command receives `store` and `as_json`."""

    @click.option(
        "--db",
        metavar="PATH",
        help="The store of probes and tunings.  [default: $KOGTUNE_DB, else in your data folder]",
    )
    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @wraps(command)
    def run(db: str | None, **rest: Any) -> None:
        from kogtune.db.store import Store

        command(store=Store(db), **rest)

    return run


def with_model(command: Command) -> Command:
    """Add MODEL and the options of `with_placement`. The command receives them as `options`."""

    @click.argument("model")
    @with_placement
    @wraps(command)
    def run(model: str, placed: dict[str, Any], **rest: Any) -> None:
        from kogtune.engine.loader.target import Options

        command(options=Options(model, **placed), **rest)

    return run


def with_placement(command: Command) -> Command:
    """Add the options that say where and how a model runs. The command receives them in the dict `placed`."""

    @click.option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.  [default: a GPU, if there is one]")
    @click.option("--devices", metavar="LIST", help="Tensor-parallel GPUs, such as 0,1,2,3, or auto to choose them.")
    @click.option("--backend", metavar="NAME", help="hopper, portable or torch.  [default: the fastest that can run]")
    @click.option("--dtype", metavar="NAME", help="bfloat16, float16 or float32.  [default: the checkpoint's]")
    @click.option(
        "--quantize",
        type=click.Choice(list(ROUNDED_FORMATS)),
        help="Round a 16-bit model's layers as they load.  [default: the checkpoint's own format]",
    )
    @click.option("--max-context", type=click.IntRange(min=2), metavar="N", help="Cap the KV cache at N tokens.")
    @click.option("--revision", metavar="REV", help="A branch, tag or commit of a Hugging Face id.  [default: main]")
    @wraps(command)
    def run(**rest: Any) -> None:
        placed = {name: rest.pop(name) for name in _PLACEMENT_OPTIONS}
        command(placed=placed, **rest)

    return run


def with_chat_template(command: Command) -> Command:
    """Add --chat-template, which sets `options.chat_template`. Put this below `with_model`."""

    @click.option("--chat-template", metavar="FILE", help="A Jinja chat template.  [default: the checkpoint's own]")
    @wraps(command)
    def run(options: "Options", chat_template: str | None, **rest: Any) -> None:
        command(options=replace(options, chat_template=chat_template), **rest)

    return run


def with_speculation(when_batching: str = "off") -> Callable[[Command], Command]:
    """Return a decorator that adds --speculate, which sets `options.speculate`. Put it below `with_max_batch`.

    A single request has a kernel of its own, which drafts would give up, so its default is always off.
    """
    default = "off" if when_batching == "off" else f"{when_batching}, or off with --max-batch 1"

    def decorate(command: Command) -> Command:
        @click.option(
            "--speculate",
            metavar="HOW",
            help=f"Draft tokens: off, auto, ngram, mtp or a small MODEL with the same tokenizer.  [default: {default}]",
        )
        @wraps(command)
        def run(options: "Options", speculate: str | None, **rest: Any) -> None:
            usual = when_batching if options.max_batch > 1 else "off"
            command(options=replace(options, speculate=usual if speculate is None else speculate), **rest)

        return run

    return decorate


def with_max_batch(default: int = 1) -> Callable[[Command], Command]:
    """Return a decorator that adds --max-batch, which sets `options.max_batch`. Put it below `with_model`."""

    def decorate(command: Command) -> Command:
        @max_batch_option(default)
        @wraps(command)
        def run(options: "Options", max_batch: int, **rest: Any) -> None:
            command(options=replace(options, max_batch=max_batch), **rest)

        return run

    return decorate


def max_batch_option(default: int | None) -> Callable[[Command], Command]:
    """Return the bare --max-batch option. The command receives `max_batch`."""
    return click.option(
        "--max-batch",
        type=click.IntRange(min=1),
        default=default,
        show_default=True,
        metavar="N",
        help="The most requests that are decoded together.",
    )


def with_rehearsal(command: Command) -> Command:
    """Add --rehearse-lanes and --link-us, which set `options.rehearsal`. Put this below `with_model`."""

    @click.option(
        "--rehearse-lanes",
        type=click.IntRange(min=2),
        metavar="N",
        help="Project the speed on N GPUs, by running the first rank's work on this one.",
    )
    @click.option(
        "--link-us",
        type=click.FloatRange(0, _LONGEST_LINK_US),
        metavar="US",
        help=f"The link latency for that projection, in microseconds.  [default: {_USUAL_LINK_US:g}]",
    )
    @wraps(command)
    def run(options: "Options", rehearse_lanes: int | None, link_us: float | None, **rest: Any) -> None:
        from kogtune.engine.parallel.placement import Rehearsal

        if link_us is not None and (rehearse_lanes is None or math.isnan(link_us)):
            raise click.UsageError("--link-us takes a number, and goes with --rehearse-lanes")
        if rehearse_lanes:
            rehearsal = Rehearsal(rehearse_lanes, _USUAL_LINK_US if link_us is None else link_us)
            options = replace(options, rehearsal=rehearsal)
        command(options=options, **rest)

    return run


def seconds(text: str | float) -> float:
    """Parse a duration option, such as 90s or 2m. One from a settings file is parsed already."""
    try:
        return durations.seconds(text) if isinstance(text, str) else text
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
