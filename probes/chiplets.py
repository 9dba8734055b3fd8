"""Find chiplets from timings of atomics: which SMs form a group, and which group each address is near (its home).

Some SMs are slower to every address, and some addresses are slower from every SM. After those effects are subtracted,
the rest depends on the pair. It counts as structure only if it repeats between passes and sorts the SMs into tight
groups.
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
_TIGHT = 0.45  # an SM's distance to its group over that to the next nearest; on a smooth gradient some reach 1
_NEARLY_ALL = 0.95
_HEAT_MAP_ADDRESSES = 256


@dataclass(frozen=True)
class Timings:
    """The cycles that an atomic took from each CTA to each address."""

    cycles: Floats  # [passes, CTAs, addresses], with at least two passes
    sites: Integers  # [CTAs]: where each ran, as an SM id on NVIDIA or an XCD id on AMD
    stride_bytes: int


@dataclass(frozen=True)
class Chiplets:
    """The groups of SMs that the timings show, and the home of each address."""

    groups: Integers  # each CTA's group; groups are numbered in order of their lowest site
    homes: Integers  # the group that is nearest to each address
    site_groups: dict[int, int]
    evidence: str

    @property
    def count(self) -> int:
        return int(self.groups.max()) + 1


def find_chiplets(timings: Timings) -> Chiplets | Skipped:
    """Cluster the SMs into chiplets, or return the reason why the timings show none.

    Engines call this at startup, so it avoids `np.unique` and `np.percentile`, which import the slow `np.ma`.
    """
    # Interference only ever adds time, so take the minimum over each half of the passes, and clip the outliers.
    halves = np.stack([half.min(0) for half in np.array_split(timings.cycles, 2)])
    cutoff = halves.size * 995 // 1000
    first, second = map(_pairwise_part, halves.clip(max=np.partition(halves, cutoff, axis=None)[cutoff]))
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
    """Summarise the timings as the record that a probe stores."""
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
    """Subtract each address's mean and each CTA's mean."""
    centred = cycles - cycles.mean(0)
    return np.asarray(centred - centred.mean(1, keepdims=True))


def _main_axes(rows: Floats) -> Floats:
    """Project the rows onto as many principal components as the groups can span, which removes most of the noise."""
    variances, axes = np.linalg.eigh(rows @ rows.T)
    return np.asarray((axes * np.sqrt(variances.clip(0)))[:, 1 - _MOST_GROUPS :], np.float64)


def _distances(points: Floats, centres: Floats) -> Floats:
    return np.asarray(np.linalg.norm(points[:, None] - centres, axis=2))


def _group_means(rows: Floats, groups: Integers) -> Floats:
    return np.stack([rows[groups == group].mean(0) for group in sorted(set(groups))])


def _cluster(points: Floats, count: int) -> Integers:
    """Return each point's group by k-means. It starts from points that are far apart, so it is deterministic."""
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
    """Renumber the groups in order of their lowest site."""
    lowest_sites = [sites[groups == group].min() for group in sorted(set(groups))]
    return np.argsort(np.argsort(lowest_sites))[groups]


def _with_homes(timings: Timings, groups: Integers, halves: tuple[Floats, Floats], evidence: str) -> Chiplets | Skipped:
    """Find each address's home, provided that both halves of the passes agree on nearly all of them."""
    one, other, homes = (_group_means(part, groups).argmin(0) for part in (*halves, halves[0] + halves[1]))
    agreeing = float((one == other).mean())
    evidence += f"; the passes agree on the home of {agreeing:.0%} of {len(homes):,} addresses"
    if agreeing < _NEARLY_ALL:
        return Skipped(f"{evidence}, which is too few")
    seen = Counter(zip(timings.sites.tolist(), groups.tolist(), strict=True))
    site_groups = dict(pair for pair, _ in reversed(seen.most_common()))  # an XCD gets the group of most of its CUs
    return Chiplets(groups, homes, site_groups, evidence)


def _longest_run(homes: Integers) -> int:
    """Return the largest power of two such that nearly all aligned runs of that many addresses have one home."""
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
