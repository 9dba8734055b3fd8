"""Finds chiplets in timings: which SMs belong together, and which group each address is near.

Some SMs, and some addresses, are slower whoever they meet. What is left once those are taken out depends on the
pair. It counts as structure only if it repeats between passes, and if it sorts the SMs into tight groups.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kogtune.probes.results import Group, HeatMap, Locality, Skipped

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_MOST_GROUPS = 8
_LEAST_AGREEMENT = 0.6  # correlation between the two halves of the passes
_LEAST_EXPLAINED = 0.9  # of the variance that repeats; 7 groups explain 86% of 8 that are equally far apart
_TIGHT = 0.45  # an SM's distance from its group over that from the next; along a smooth slope, some come to 1
_NEARLY_ALL = 0.95
_HEAT_MAP_ADDRESSES = 256


@dataclass(frozen=True)
class Timings:
    cycles: Floats  # [passes, programs, addresses], with at least two passes
    sites: Integers  # [programs]
    stride_bytes: int


@dataclass(frozen=True)
class Chiplets:
    groups: Integers  # of each program, numbered in order of their lowest site
    homes: Integers  # the group that is nearest to each address
    site_groups: dict[int, int]
    evidence: str

    @property
    def count(self) -> int:
        return int(self.groups.max()) + 1


def find_chiplets(timings: Timings) -> Chiplets | Skipped:
    """Engines call this as they start. It avoids `np.unique` and `np.percentile`, which take long to import `np.ma`."""
    # A disturbance only ever adds time, so take the least of a few passes, and cap what is still far out.
    halves = np.stack([half.min(0) for half in np.array_split(timings.cycles, 2)])
    rank = halves.size * 995 // 1000
    first, second = map(_pairwise_part, halves.clip(max=np.partition(halves, rank, axis=None)[rank]))
    repeating = float((first * second).sum())
    agreement = repeating / (float(np.linalg.norm(first) * np.linalg.norm(second)) or 1.0)
    evidence = f"the pattern's correlation between passes is {agreement:.2f}"
    if agreement < _LEAST_AGREEMENT:
        return Skipped(f"{evidence}, which is noise")

    points = _main_axes(first + second)
    for count in range(2, min(_MOST_GROUPS, len(points) // 2) + 1):
        groups = _cluster(points, count)
        if len(set(groups)) < count:
            break
        left = [part - _group_means(part, groups)[groups] for part in (first, second)]
        if (explained := 1 - float((left[0] * left[1]).sum()) / repeating) >= _LEAST_EXPLAINED:
            if not _are_tight(points, groups):
                break
            groups = _numbered(groups, timings.sites)
            evidence += f"; {count} groups explain {min(explained, 1):.0%} of it"
            return _with_homes(timings, groups, (first, second), evidence)
    return Skipped(f"{evidence}, but it sorts the SMs into no clear groups")


def describe_locality(timings: Timings) -> Locality:
    cycles, found = timings.cycles.min(0), find_chiplets(timings)
    if isinstance(found, Skipped):
        return Locality("no structure seen", found.reason, _heat_map(timings, np.zeros_like(timings.sites)))
    is_near = found.groups[:, None] == found.homes
    members = [timings.sites[found.groups == group] for group in range(found.count)]
    return Locality(
        summary=f"{found.count} groups of {' + '.join(str(len(sites)) for sites in members)}",
        evidence=found.evidence,
        heat_map=_heat_map(timings, found.groups),
        groups=tuple(Group(len(sites), tuple(np.unique(sites).tolist())) for sites in members),
        granule_bytes=timings.stride_bytes * _longest_run(found.homes),
        near_cycles=float(np.median(cycles[is_near])),
        far_cycles=float(np.median(cycles[~is_near])),
    )


def _pairwise_part(cycles: Floats) -> Floats:
    centred = cycles - cycles.mean(0)
    return np.asarray(centred - centred.mean(1, keepdims=True))


def _main_axes(rows: Floats) -> Floats:
    """The rows in as few dimensions as the groups can span, which leaves out most of the noise."""
    variances, axes = np.linalg.eigh(rows @ rows.T)
    return np.asarray((axes * np.sqrt(variances.clip(0)))[:, 1 - _MOST_GROUPS :], np.float64)


def _distances(points: Floats, centres: Floats) -> Floats:
    return np.asarray(np.linalg.norm(points[:, None] - centres, axis=2))


def _group_means(rows: Floats, groups: Integers) -> Floats:
    return np.stack([rows[groups == group].mean(0) for group in sorted(set(groups))])


def _cluster(points: Floats, count: int) -> Integers:
    """k-means, from points that are far apart, so that no chance is involved."""
    centres = points[:1]
    for _ in range(count - 1):
        centres = np.vstack([centres, points[_distances(points, centres).min(1).argmax()]])
    for _ in range(5):
        groups = _distances(points, centres).argmin(1)
        centres = _group_means(points, groups)
    return np.asarray(groups)


def _are_tight(points: Floats, groups: Integers) -> bool:
    own, next_nearest = np.sort(_distances(points, _group_means(points, groups)), 1).T[:2]
    return bool((own <= _TIGHT * next_nearest).mean() >= _NEARLY_ALL and np.bincount(groups).min() > 1)


def _numbered(groups: Integers, sites: Integers) -> Integers:
    lowest_sites = [sites[groups == group].min() for group in sorted(set(groups))]
    return np.argsort(np.argsort(lowest_sites))[groups]


def _with_homes(timings: Timings, groups: Integers, halves: tuple[Floats, Floats], evidence: str) -> Chiplets | Skipped:
    one, other, homes = (_group_means(part, groups).argmin(0) for part in (*halves, halves[0] + halves[1]))
    agreeing = float((one == other).mean())
    evidence += f"; the passes agree on the home of {agreeing:.0%} of {len(homes):,} addresses"
    if agreeing < _NEARLY_ALL:
        return Skipped(f"{evidence}, which is too few")
    seen = Counter(zip(timings.sites.tolist(), groups.tolist(), strict=True))
    site_groups = dict(pair for pair, _ in reversed(seen.most_common()))  # an XCD goes with most of its CUs
    return Chiplets(groups, homes, site_groups, evidence)


def _longest_run(homes: Integers) -> int:
    """The largest power of two such that nearly all aligned runs of that many addresses have one home."""
    run = 1
    while 2 * run < len(homes):
        runs = homes[: len(homes) // (2 * run) * 2 * run].reshape(-1, 2 * run)
        if (runs == runs[:, :1]).all(1).mean() < _NEARLY_ALL:
            break
        run *= 2
    return run


def _heat_map(timings: Timings, groups: Integers) -> HeatMap:
    shown = timings.cycles.min(0)[np.lexsort((timings.sites, groups)), :_HEAT_MAP_ADDRESSES]
    low, high = np.percentile(shown, [0.5, 99.5])
    levels = np.rint((shown - low) / (high - low or 1) * 15).clip(0, 15).astype(int)
    rows = tuple("".join(f"{level:x}" for level in row) for row in levels.tolist())
    return HeatMap(timings.stride_bytes, float(low), float(high), rows)
