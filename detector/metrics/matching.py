"""Pairing detections with true boxes, for all images and classes at once."""

from typing import NamedTuple

import numpy as np

from detector.records import Boxes, Detections, Kind, ranges, rows, stack

_PAIRS_AT_ONCE = 1 << 16


class Pairs(NamedTuple):
    """Overlapping boxes, in order of detection and then of true box."""

    detection: np.ndarray
    truth: np.ndarray
    overlap: np.ndarray


def regions_per_class(truth: Boxes, class_count: int) -> Boxes:
    """Turn each DontCare region into a crowd of every class."""
    regions = np.flatnonzero(truth.kind == Kind.DONT_CARE)
    copies = rows(truth, np.repeat(regions, class_count))
    copies.classes[:], copies.kind[:] = np.tile(np.arange(class_count), len(regions)), Kind.CROWD
    return stack([rows(truth, truth.kind != Kind.DONT_CARE), copies])


def by_class_and_score(detections: Detections) -> Detections:
    """In the order that curves are drawn in. Equal scores go by image, and then keep their order."""
    order = stable_order(detections.image)
    # Whole-number ranks stand in for the scores, since sorting floats stably is several times slower.
    distinct, rank = np.unique(-detections.score[order], return_inverse=True)
    return rows(detections, order[stable_order(detections.classes[order] * len(distinct) + rank)])


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of non-negative integers. Packing each with its position allows NumPy's fastest sort."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    return np.sort(keys.astype(np.int64) << bits | np.arange(len(keys))) & ((1 << bits) - 1)


def run_starts(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys begins."""
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)])


def rank_in_group(groups: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier entries have the same group."""
    order = stable_order(groups)
    starts = run_starts(groups[order])
    rank = np.empty(len(groups), np.int64)
    rank[order] = np.arange(len(groups)) - np.repeat(starts, np.diff(starts, append=len(groups)))
    return rank


def overlapping_pairs(
    detections: Detections, truth: Boxes, minimum: float, region: np.ndarray | None = None, same_class: bool = True
) -> Pairs:
    """The pairs in one image whose overlap is at least `minimum`.

    Overlap is IoU. For a true box marked in `region`, it is the share of the detection's own area inside it.
    """
    images = max(truth.image.max(initial=0), detections.image.max(initial=0)) + 1
    truth_group, group = (table.image + table.classes * images * same_class for table in (truth, detections))
    order = stable_order(truth_group)
    # Each detection's true boxes are a run of `order`. The last entries stand for a group with none.
    groups, starts, sizes = (np.append(part, -1) for part in np.unique(truth_group[order], True, return_counts=True))
    place = np.searchsorted(groups[:-1], group)
    first, counts = starts[place], np.where(groups[place] == group, sizes[place], 0)
    found = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    cuts = run_starts(counts.cumsum() // _PAIRS_AT_ONCE).tolist()
    for start, stop in zip(cuts, [*cuts[1:], len(group)], strict=False):
        d = np.repeat(np.arange(start, stop), counts[start:stop])
        t = order[ranges(first[start:stop], counts[start:stop])]
        a, b = detections.xyxy.take(d, 0).T, truth.xyxy.take(t, 0).T
        width, height = (np.minimum(a[axis + 2], b[axis + 2]) - np.maximum(a[axis], b[axis]) for axis in (0, 1))
        touching = np.flatnonzero((width > 0) & (height > 0))
        d, t, intersection = d[touching], t[touching], width[touching] * height[touching]
        whole = detections.box_area[d] + truth.box_area[t] - intersection
        overlap = intersection / (whole if region is None else np.where(region[t], detections.box_area[d], whole))
        found.append(rows(Pairs(d, t, overlap), overlap >= minimum))
    return stack(found)


def best_pairs(pairs: Pairs) -> Pairs:
    """Each detection's pair of highest overlap; the first, if several are equal."""
    ranked = rows(pairs, np.lexsort((-pairs.overlap, pairs.detection)))
    return rows(ranked, run_starts(ranked.detection))


def greedy_match(
    chooser: np.ndarray, option: np.ndarray, group: np.ndarray, appeal: np.ndarray, reusable: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Choosers take turns, lowest number first, and each takes the most appealing option that is still free.

    Each of P pairs offers an `option` to a `chooser`, and pairs are sorted by chooser. `appeal` (P, C) holds
    small integers for C separate contests, with 0 for "not allowed"; among equals the later pair wins.
    Choosers in different `group`s share no options, so all groups take their turns together.

    Returns the M choosers, and (M, C) the option that each took, or −1.
    """
    starts = run_starts(chooser)
    lengths, contests = np.diff(starts, append=len(chooser)), appeal.shape[1]
    choice = np.full((len(starts), contests), -1, np.int32)
    free = np.ones((option.max(initial=0) + 1, contests), bool)
    turn = rank_in_group(group[starts])
    order = stable_order(turn)
    for now in np.split(order, run_starts(turn[order])[1:]) if len(order) else ():
        best, taken = np.zeros((len(now), contests), appeal.dtype), choice[now]
        active = np.arange(len(now))
        for offer in range(lengths[now].max()):
            active = active[lengths[now[active]] > offer]
            pair = starts[now[active]] + offer
            value = appeal[pair] * free[option[pair]]
            taken[active] = np.where((value > 0) & (value >= best[active]), option[pair, None], taken[active])
            best[active] = np.maximum(best[active], value)
        choice[now] = taken
        pairs = ranges(starts[now], lengths[now])
        used = np.repeat(taken, lengths[now], 0) == option[pairs, None]
        free[option[pairs]] &= ~used if reusable is None else ~used | reusable[pairs, None]
    return chooser[starts], choice
