"""Measures what `--quantize` costs a real model, in perplexity and in agreement with its 16-bit self.

python -m tests.benchmarks.quality HuggingFaceTB/SmolLM2-135M-Instruct               # on a GPU
python -m tests.benchmarks.quality HuggingFaceTB/SmolLM2-135M-Instruct --reference   # on a CPU

The logits come from `Engine.logits`, which decodes one token at a time. A CPU unpacks every weight for each token, so
`--reference` passes the same loaded weights to the torch reference instead, which takes a whole window at once in fp32.
The default text is the part of Python's language reference that ships with Python, for `help()`.
"""

import argparse
import gc
import hashlib
import platform
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy

from kogtune import Engine
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.reference.transformer import Transformer


def spread_windows(token_ids, count, length):
    """Return `count` runs of `length` tokens, spread evenly over the text, with no overlap."""
    if (stride := len(token_ids) // count) < length:
        raise ValueError(f"the text has {len(token_ids):,} tokens, too few for {count} windows of {length:,}")
    return [token_ids[start : start + length] for start in range(0, count * stride, stride)]


def decode_logits(options):
    return Engine(options.model, options.device, max_context=options.max_context, quantize=options.quantize).logits


def reference_logits(options):
    target = resolve(options)
    spec, weights = target.placement.spec, target.load()[1]

    def logits(token_ids):
        model = Transformer.with_cache(spec, weights, len(token_ids), torch.float32, residual_dtype=torch.float32)
        return model.logits(model.forward(TokenRun(token_ids))).cpu()

    return logits


def score(logits_of, windows):
    """Return the loss of each token but a window's first, and the token that the model would have put there."""
    losses, top_tokens = [], []
    for window in windows:
        logits = logits_of(window[:-1])
        losses.append(cross_entropy(logits, torch.tensor(window[1:]), reduction="none"))
        top_tokens.append(logits.argmax(-1))
    return torch.stack(losses), torch.stack(top_tokens)


def compare(model, device, windows, load):
    """Yield a row of the table for the 16-bit model, and then one for each format."""
    for quantize in (None, "fp8", "int4"):
        options = Options(model, device, max_context=len(windows[0]), quantize=quantize)
        losses, top_tokens = score(load(options), windows)
        gc.collect()  # frees this model before the next loads
        torch.cuda.empty_cache()
        if quantize is None:
            exact_losses, exact_tokens = losses, top_tokens
            yield "16-bit", f"{losses.mean().exp():.3f}", "", ""
            continue
        rises = (losses - exact_losses).mean(1)  # one for each window, since neighbouring tokens aren't independent
        ratio = rises.mean().exp()
        rise = f"{ratio - 1:+.1%} ± {ratio * rises.std() / len(rises) ** 0.5:.1%}"
        yield quantize, f"{losses.mean().exp():.3f}", rise, f"{(top_tokens == exact_tokens).float().mean():.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a 16-bit checkpoint")
    parser.add_argument("--device")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to use instead of the default text")
    parser.add_argument("--windows", type=int, default=16, help="how many runs of the text to score")
    parser.add_argument("--length", type=int, default=256, help="the tokens that are scored in each")
    parser.add_argument("--reference", action="store_true", help="use the torch reference, not the decode path")
    arguments = parser.parse_args()
    if arguments.windows < 2 or arguments.length < 1:
        parser.error("give at least 2 windows of at least 1 token")

    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(map(topics.get, sorted(topics)))
    name = arguments.text or f"the language reference of Python {platform.python_version()}"
    tokenizer = resolve(Options(arguments.model, arguments.device), check_memory=False).tokenizer
    try:
        windows = spread_windows(tokenizer.encode(text), arguments.windows, arguments.length + 1)
    except ValueError as error:
        parser.error(str(error))
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    print(f"{arguments.windows} windows of {arguments.length:,} tokens from {name} (SHA-256 {digest})\n")
    print("| Weights | Perplexity | Rise, with its standard error | Same top token |\n|---|---|---|---|")
    load = reference_logits if arguments.reference else decode_logits
    for row in compare(arguments.model, arguments.device, windows, load):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
