"""Defines a launch's arguments. Their fields hold tensors on the host, and pointers on the device."""

from typing import Any, NamedTuple

from kogtune.kernels.dimensions import Vectors
from kogtune.kernels.sharding import ShardingPlan
from kogtune.kernels.states import States


class DeltaWeights(NamedTuple):
    """DeltaNet's weights outside its matrices, in fp32. Each field's first axis counts the DeltaNet layers."""

    convolution: Any  # [taps, channels]
    log_rates: Any  # [value heads]: `A_log`
    rate_biases: Any  # [value heads]: `dt_bias`
    norm: Any  # [value_dim]


class Model(NamedTuple):
    """A rank's weights. A tensor that the model doesn't have is None, and the kernel never reads it."""

    weights: Any  # a tuple like `Dimensions.matrices`; each is [layers, local lanes, (experts,) rows, padded width]
    scales: Any  # a tuple like `weights`, for its quantised matrices. kernels/formats.py has the layout of both
    orders: Any  # a tuple like `weights`; each is [layers, (experts,) width], the input of each reordered column
    embedding: Any  # [the rank's vocabulary, padded hidden]
    norm_weights: Any  # [norms, hidden], in the order of `Dimensions.norms`
    qk_norm_weight: Any  # [attention layers, 2, widest head]
    biases: Any  # a tuple like `weights`; each is [layers, (experts,) rows]
    windows: Any  # [attention layers]
    norm_eps: Any
    deltanet: DeltaWeights
    vectors: Vectors


class Cache(NamedTuple):
    """A rank's KV pool, its state pool, and the RoPE tables. See kernels/paging.py."""

    k: Any  # [layers per table, the rank's planes, pages * PAGE_SIZE, head_dim]
    v: Any
    cos: Any  # [positions, angles]
    sin: Any
    pages: Any
    places: Any  # [attention layers, 2]: `CacheLayout.places`
    states: States


class Rows(NamedTuple):
    """The settings of each batch row. On the device, each field is a tuple with an entry for each row.

    A sequence may take several adjacent rows, if its tokens are given or drafted. They hold consecutive positions.
    """

    start: Any  # the row's position in the first step
    stride: Any  # how far its position moves in a step: 1, or the number of rows among which given tokens are spread
    behind: Any  # how many of the rows before it belong to its sequence
    last_position: Any
    temperature: Any
    seed: Any
    top_k: Any  # at most the size of the vocabulary
    top_p: Any
    min_p_gap: Any  # how far a logit may lie below the highest
    presence_penalty: Any
    frequency_penalty: Any
    repetition_penalty: Any
    min_position: Any  # the first position at which it may choose an end token
    logprob_entries: Any  # how much of its record to write; see ops/logprobs.py
    accepted_shift: Any  # where its sequence's field of `Step.accepted` starts
    history: Any  # where its sequence's tokens start in `Drafts.histories`
    least_match: Any  # the shortest n-gram match that gives this row a draft


class Processors(NamedTuple):
    """What changes the logits before sampling. See ops/processors.py."""

    rows: Any  # a mask of the rows that have any processor, a grammar included
    biased: Any  # a mask of the rows that use `bias`
    penalised: Any  # a mask of the rows that use `counts`
    bias: Any  # [rows, vocab]
    counts: Any  # [rows, vocab]: how often the reply has each token, plus IN_PROMPT if the prompt has it
    logits: Any  # [rows, the rank's vocabulary], for the results


class Masks(NamedTuple):
    """The tokens that each row's grammar allows next. See ops/masks.py."""

    rows: Any  # a mask of the rows that have a grammar
    on_host: Any  # [rows, mask_words + FORCED_WORDS], in pinned host memory
    steps_sent: Any  # [1], in pinned host memory: how many steps' masks the host has written
    on_device: Any  # [2, rows, mask_words + FORCED_WORDS]
    patience_ms: Any  # how long to wait for the host


class Logprobs(NamedTuple):
    rows: Any  # a mask of the rows that want them
    records: Any  # [steps, rows, *RECORD_SHAPE], in pinned host memory


class Drafts(NamedTuple):
    """The rows that check drafts, and what the kernel needs to draft for itself. See ops/drafts.py."""

    rows: Any  # a mask; each sequence's first row isn't in it
    histories: Any  # each drafting sequence's tokens, with room for more
    sent: Any  # [steps, rows], in pinned host memory: the next step's drafts, and in a first row the match's length
    times_ns: Any  # [steps], in pinned host memory: when each step ended
    depth: Any  # how many drafts the MTP head makes for a step
    sampled: Any  # a mask of the rows whose temperature is above 0


class Batch(NamedTuple):
    """What one launch is to decode, how it samples, and where it writes its results. A mask has a bit for each row."""

    rows: Rows
    live: Any  # a mask of the rows that take the first step
    continuing: Any  # a mask of the rows that belong to the same sequence as the row before
    noisy: Any  # a mask of the rows that sample from all of the model's own logits
    filtered: Any  # a mask of the rows that sample with top_k, top_p and min_p_gap
    processors: Processors
    masks: Masks
    logprobs: Logprobs
    drafts: Drafts
    ends: Any  # [vocab]: for each token, a mask of the rows that it ends
    given: Any  # [given_steps, rows]: input tokens; where there is none, or -1, a row takes the token that it chose.
    # One more step follows them, because the MTP head reads the token after each row's.
    given_steps: Any
    page_tables: Any  # [rows, tables, table_length]
    table_length: Any
    state_slots: Any  # each row's slot in the state pool, packed in 64 bits
    chosen: Any  # [steps, rows], in pinned host memory
    pause: Any  # [1], in pinned host memory; once it is set, the launch ends after a step
    logits: Any  # [steps, rows, the rank's vocabulary]; only one step's unless `keep_logits` is set
    keep_logits: Any
    choices: Any  # [steps, rows, layers, top_k]: the chosen experts; written only with `keep_logits`
    trace: Any  # [CTAs, steps, phases, 3], zeroed; only a traced build writes it
    steps: Any  # the most that the launch takes


class Peers(NamedTuple):
    """How a rank reaches the other lanes. The kernel never reads this if there is only one lane."""

    buffers: Any  # a tuple of every rank's peer buffer
    buffer: Any  # this rank's peer buffer
    first_lane: Any
    link_ns: Any  # in a rehearsal, how long words take to cross a link


def signature(dtype: str, sharding: ShardingPlan, batch_rows: int) -> dict[str, Any]:
    """Return the Triton types of the arguments that both kernels take. `dtype` is "bf16" or "fp16"."""
    stored = f"*{dtype}"
    formats = [matrix.format for matrix in sharding.lane.matrices]
    per_matrix = (stored,) * len(formats)
    reals = "temperature", "top_p", "min_p_gap", "presence_penalty", "frequency_penalty", "repetition_penalty"
    row = Rows(*("fp32" if name in reals else "i32" for name in Rows._fields))._replace(seed="u64")
    states = States(matrices="*fp32", positions="*i32", updates="*fp32", inputs=stored)
    return {
        "model": Model(
            weights=tuple("*i32" if held else stored for held in formats),
            scales=tuple(f"*{held.scale_storage}" if held else stored for held in formats),
            orders=("*i32",) * len(formats),
            embedding=stored,
            norm_weights=stored,
            qk_norm_weight=stored,
            biases=per_matrix,
            windows="*i32",
            norm_eps="fp32",
            deltanet=DeltaWeights("*fp32", "*fp32", "*fp32", "*fp32"),
            vectors=Vectors("*fp32", "*fp32", "*fp32", "*fp32"),
        ),
        "cache": Cache(stored, stored, cos="*fp32", sin="*fp32", pages="i32", places="*i32", states=states),
        "batch": Batch(
            rows=Rows(*((kind,) * batch_rows for kind in row)),
            live="i32",
            continuing="i32",
            noisy="i32",
            filtered="i32",
            processors=Processors("i32", "i32", "i32", bias="*fp32", counts="*i32", logits="*fp32"),
            masks=Masks("i32", on_host="*i32", steps_sent="*i32", on_device="*i32", patience_ms="i32"),
            logprobs=Logprobs("i32", records="*i64"),
            drafts=Drafts("i32", histories="*i32", sent="*i32", times_ns="*i64", depth="i32", sampled="i32"),
            ends="*i8",
            given="*i32",
            given_steps="i32",
            page_tables="*i32",
            table_length="i32",
            state_slots="u64",
            chosen="*i32",
            pause="*i32",
            logits="*fp32",
            keep_logits="i32",
            choices="*i32",
            trace="*i64",
            steps="i32",
        ),
        "workspace": "*i32",
        "route_table": "*i32",
        "timeout_ms": "i32",
        "peers": Peers(buffers=("*i32",) * sharding.ranks, buffer="*i32", first_lane="i32", link_ns="u32"),
    }
