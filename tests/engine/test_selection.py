import pytest
import torch

from detector.config import load_config
from detector.engine.fast.fusing import fused
from detector.engine.fast.sparse import confident_candidates
from detector.engine.selection import Selection, select
from detector.model import build_model
from detector.structures import Candidates
from tests.helpers import TINY, iou


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("multi_label", "max_det"), [(False, 300), (True, 300), (True, 12), (True, None)])
@pytest.mark.parametrize("needs_nms", [True, False])
def test_selection_equals_a_naive_loop(seed, multi_label, max_det, needs_nms):
    torch.manual_seed(seed)
    corners, scores = torch.rand(150, 2) * 25 - 10, torch.rand(150, 3)
    boxes = torch.cat([corners, corners + 30 + torch.rand(150, 2) * 10], 1)
    pool = [
        (own, p, c)
        for p, row in enumerate(scores.tolist())
        for c, own in enumerate(row)
        if multi_label or own == max(row)
    ]
    kept = []
    for score, point, name in sorted(pool, reverse=True):
        clear = all(c != name or iou(boxes[p].tolist(), boxes[point].tolist()) <= 0.4 for _, p, c in kept if needs_nms)
        if score > 0.3 and clear:
            kept.append((score, point, name))
    found = select(Candidates(boxes, scores), Selection(0.3, 0.4, max_det, multi_label), needs_nms)
    assert list(zip(found.score.tolist(), found.xyxy.tolist(), found.classes.tolist(), strict=True)) == [
        (score, boxes[point].tolist(), name) for score, point, name in kept[:max_det]
    ]


def test_nothing_passes():
    assert select(Candidates(torch.zeros(0, 4), torch.zeros(0, 3)), Selection(), True).xyxy.shape == (0, 4)


@torch.no_grad()
@pytest.mark.parametrize("share", [0, 0.05, 0.9])
@pytest.mark.parametrize("added", [[], [2, 1]], ids=str)
def test_boxes_computed_at_few_points_equal_the_dense_ones(share, added):
    config = load_config(["yolov8n-p2"], [*TINY, f"model.added_classes={added}"])
    model, images = build_model(config.model, 2 + sum(added)), torch.rand(2, 3, 64, 96)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)  # a side branch starts out correcting nothing
    for module in model.modules():
        module.momentum = 1.0  # real statistics, so that points differ
    model(images)
    model = fused(model)
    boxes, scores = model.decode(model(images))
    threshold = float(scores.amax(2).quantile(1 - share)) * 1.00001
    for (own_boxes, own_scores), *dense in zip(
        confident_candidates(model, images, threshold), boxes, scores, strict=True
    ):
        passing = dense[1].amax(1) > threshold
        torch.testing.assert_close(
            (own_boxes, own_scores), (dense[0][passing], dense[1][passing]), atol=1e-3, rtol=1e-4
        )


def test_a_box_that_is_inside_out_suppresses_no_other():
    candidates = Candidates(torch.tensor([[100.0, 0, 50, 50], [200, 200, 230, 230]]), torch.tensor([[0.9], [0.8]]))
    assert select(candidates, Selection(), True).xyxy.tolist() == [[100, 0, 100, 50], [200, 200, 230, 230]]
