"""The memory ceiling: the bytes that decoding must read, and how fast the devices can read them."""

from kogtune.bench.workload import Workload
from kogtune.engine.model.spec import DTYPE_BYTES, DType
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.dimensions import ceil_div
from kogtune.probes.measure import measure_bandwidth
from kogtune.probes.results import Bandwidth


def bytes_per_token(
    placement: Placement, dtype: DType, workload: Workload, requests: int = 1, experts: float | None = None
) -> int:
    """Return the mean bytes read for one token: a share of the step's weights and scales, and its own KV and state.

    A step reads `experts` of each sparse layer's experts. The default is those of one token.
    """
    lane, batches = placement.sharding.lane, ceil_div(requests, placement.max_batch)
    weights = placement.sharding.lanes * lane.streamed_bytes(DTYPE_BYTES[dtype], experts) * batches // requests
    cached = placement.sharding.lanes * lane.cached_values(workload.prompt_tokens + workload.new_tokens // 2)
    state = placement.sharding.lanes * lane.state_bytes(DTYPE_BYTES[dtype])
    return on_devices(weights + cached * DTYPE_BYTES[dtype] + state, placement)


def measure_gb_per_s(placement: Placement) -> float | None:
    """Return the devices' total read bandwidth, or None if one can't be measured. This needs free memory on each."""
    bandwidths = [measure_bandwidth(device) for device in placement.distinct_devices]
    rates = [bandwidth.read_gb_per_s for bandwidth in bandwidths if isinstance(bandwidth, Bandwidth)]
    return sum(rates) if len(rates) == len(bandwidths) else None


def on_devices(whole_bytes: int, placement: Placement) -> int:
    """Return the part of `whole_bytes` that is on the devices. A rehearsal holds only its first rank."""
    return whole_bytes * len(placement.devices) // placement.sharding.ranks
