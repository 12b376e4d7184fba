"""Pairing detections with true boxes, for all images and classes at once."""

from itertools import pairwise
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
    detections: Detections,
    truth: Boxes | Detections,
    minimum: float,
    region: np.ndarray | None = None,
    same_class: bool = True,
) -> Pairs:
    """The pairs in one image whose overlap is at least `minimum`.

    Overlap is IoU. For a true box marked in `region`, it is the share of the detection's own area inside it.
    """
    image_count = max(truth.image.max(initial=0), detections.image.max(initial=0)) + 1
    truth_group, detection_group = truth.image, detections.image
    if same_class:
        truth_group = truth_group + truth.classes * image_count
        detection_group = detection_group + detections.classes * image_count

    # Sorted by group, the true boxes that a detection can pair with are `counts` boxes from `first` on.
    order = stable_order(truth_group)
    first, counts = _find_runs(truth_group[order], detection_group)

    # The pairs are laid out in chunks, which bounds the memory and keeps it in the CPU's cache.
    found = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    cuts = run_starts(counts.cumsum() // _PAIRS_AT_ONCE).tolist()
    for start, stop in pairwise([*cuts, len(counts)]):
        detection = np.repeat(np.arange(start, stop), counts[start:stop])
        true_box = order[ranges(first[start:stop], counts[start:stop])]
        pairs = _touching_pairs(detections, truth, detection, true_box, region)
        found.append(rows(pairs, pairs.overlap >= minimum))
    return stack(found)


def _find_runs(ordered: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each key's run in the sorted array `ordered` begins, and its length, which is 0 if it has none."""
    # An extra entry at the end stands for the keys that are above them all.
    distinct, starts, lengths = (np.append(part, -1) for part in np.unique(ordered, True, return_counts=True))
    place = np.searchsorted(distinct[:-1], keys)
    return starts[place], np.where(distinct[place] == keys, lengths[place], 0)


def _touching_pairs(
    detections: Detections,
    truth: Boxes | Detections,
    detection: np.ndarray,
    true_box: np.ndarray,
    region: np.ndarray | None,
) -> Pairs:
    """Those of the pairs (detection[i], true_box[i]) that share any area, with their overlaps."""
    ax1, ay1, ax2, ay2 = detections.xyxy.take(detection, 0).T
    bx1, by1, bx2, by2 = truth.xyxy.take(true_box, 0).T
    width = np.minimum(ax2, bx2) - np.maximum(ax1, bx1)
    height = np.minimum(ay2, by2) - np.maximum(ay1, by1)
    touching = np.flatnonzero((width > 0) & (height > 0))
    detection, true_box = detection[touching], true_box[touching]

    intersection = width[touching] * height[touching]
    whole = detections.box_area[detection] + truth.box_area[true_box] - intersection
    if region is not None:
        whole = np.where(region[true_box], detections.box_area[detection], whole)
    return Pairs(detection, true_box, intersection / whole)


def best_pairs(pairs: Pairs) -> Pairs:
    """Each detection's pair of highest overlap; the first, if several are equal."""
    ranked = rows(pairs, np.lexsort((-pairs.overlap, pairs.detection)))
    return rows(ranked, run_starts(ranked.detection))


def greedy_match(
    chooser: np.ndarray, option: np.ndarray, group: np.ndarray, appeal: np.ndarray, reusable: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Choosers take turns, lowest number first, and each takes the most appealing option that is still free.

    For COCO, the choosers are detections by falling score, the options are true boxes, and there is a contest for each
    IoU threshold. Here are two contests, at IoU 0.5 and 0.75:

        chooser  option  IoU   appeal     contest 0                contest 1
        0        7       0.6   [1, 0]     takes 7                  takes nothing
        1        8       0.55  [1, 0]
        1        7       0.8   [1, 1]     finds 7 gone, takes 8    takes 7

    The result is ([0, 1], [[7, -1], [8, 7]]): the M choosers, and (M, C) the option that each took, or −1.

    `chooser`, `option`, `group` and `reusable` are (P,), for P pairs that are sorted by chooser. `appeal` (P, C) holds
    small integers for C separate contests. An appeal of 0 means "not allowed", and among equals the later pair wins.
    A `reusable` option, such as a crowd, stays free. Choosers in different groups share no options, so all groups take
    their turns together, and the loop runs only as often as the largest group has choosers.
    """
    first_pair = run_starts(chooser)  # (M,)
    pair_counts = np.diff(first_pair, append=len(chooser))  # (M,)
    contests = appeal.shape[1]
    choice = np.full((len(first_pair), contests), -1, np.int32)
    free = np.ones((option.max(initial=0) + 1, contests), bool)

    for now in _turns(group[first_pair]):
        choice[now] = _best_free_options(first_pair[now], pair_counts[now], option, appeal, free)
        pairs = ranges(first_pair[now], pair_counts[now])
        used = np.repeat(choice[now], pair_counts[now], 0) == option[pairs, None]  # (pairs, C)
        if reusable is not None:
            used &= ~reusable[pairs, None]
        free[option[pairs]] &= ~used
    return chooser[first_pair], choice


def _turns(groups: np.ndarray) -> list[np.ndarray]:
    """The positions of every group's first member, then those of every group's second, and so on."""
    turn = rank_in_group(groups)
    order = stable_order(turn)
    return np.split(order, run_starts(turn[order])[1:]) if len(order) else []


def _best_free_options(
    first_pair: np.ndarray, pair_counts: np.ndarray, option: np.ndarray, appeal: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """(N, C): what each of N choosers takes. All look at their first pair, then at their second, and so on."""
    shape = len(first_pair), appeal.shape[1]
    best_appeal = np.zeros(shape, appeal.dtype)
    taken = np.full(shape, -1, np.int32)
    looking = np.arange(len(first_pair))
    for offer in range(pair_counts.max()):
        looking = looking[pair_counts[looking] > offer]
        pair = first_pair[looking] + offer
        offered = appeal[pair] * free[option[pair]]  # An option that is gone has no appeal.
        better = (offered > 0) & (offered >= best_appeal[looking])
        taken[looking] = np.where(better, option[pair, None], taken[looking])
        best_appeal[looking] = np.maximum(best_appeal[looking], offered)
    return taken
