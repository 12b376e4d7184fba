import numpy as np
import pytest
import torch

from detector.data.dataset import Dataset
from detector.data.images import Letterbox, read_image
from detector.engine.checkpoint import load_checkpoint
from detector.engine.confidence import only_classes
from detector.engine.gradcam import grad_cam
from detector.engine.selection import Selection
from detector.model import Detector, to_input


def shares_of_heat(model, data, layer):
    """Where a picture has several classes: the share of the heat on the one that is asked about, and on the others."""
    split, shares = Dataset(data).split("val"), []
    for index, file in enumerate(split.images.file):
        boxes, classes = (own[split.boxes.image == index] for own in (split.boxes.xyxy, split.boxes.classes))
        for label in np.unique(classes) if len(set(classes)) > 1 else ():
            selection = Selection(only_classes(0.25, [label], split.names))
            heat = grad_cam(model, layer, read_image(file), Letterbox.plan(np.array([128, 96]), 128), selection).heat
            masks = np.zeros((2, 96, 128), bool)
            for (x1, y1, x2, y2), own in zip(boxes.astype(int), classes, strict=True):
                masks[int(own != label), y1:y2, x1:x2] = True
            shares.append([heat[mask].sum() / max(heat.sum(), 1e-9) for mask in masks])
    assert len(shares) > 10
    return np.mean(shares, 0)


@pytest.mark.parametrize("layer", ["neck", "backbone.p3"])
def test_the_heat_lies_on_the_object_asked_about_and_not_with_random_weights(trained, layer):
    saved = load_checkpoint(trained[0])
    asked, others = shares_of_heat(saved.build_model(), trained[1], layer)
    by_chance, _ = shares_of_heat(Detector(saved.config.model, 3).eval(), trained[1], layer)
    assert asked > 0.5 and others < 0.15 and by_chance < 0.25


def test_the_pooled_form_is_the_papers_equation(trained):
    model, image = load_checkpoint(trained[0]).build_model(), read_image(trained[1] / "images/val/val0001.jpg")
    heat = grad_cam(model, "neck.top_down.p3", image, Letterbox.plan(np.array([128, 96]), 128), Selection(), True).heat
    maps = []
    model.neck.top_down.p3.register_forward_hook(lambda *hooked: maps.append(hooked[2]))
    logits = model(to_input(torch.from_numpy(image)[None])).class_logits
    (gradient,) = torch.autograd.grad(logits[logits.sigmoid() > 0.25].sum(), maps)
    cam = sum(gradient[0, k].mean() * maps[0][0, k] for k in range(gradient.shape[1])).relu().detach()
    cam = torch.nn.functional.interpolate(cam[None, None], (96, 128), mode="bilinear")[0, 0]
    np.testing.assert_allclose(heat, cam / cam.max(), atol=1e-3)


def test_the_command_sets_models_side_by_side(cli, trained, tmp_path):
    words = [
        "--weights",
        trained[0],
        "--weights",
        trained[0].with_name("last.pt"),
        trained[1] / "images/val/val0001.jpg",
    ]
    assert cli("explain", *words, "--out", tmp_path, "--classes", "circle")[0] == 0
    assert read_image(tmp_path / "val0001.jpg.png").shape[1] // 480 == 3
    for flags, message in (
        ([], "exists already"),
        (["--layer", "neck.p9"], "no layer"),
        (["--layer", "head"], "no map"),
    ):
        code, text = cli("explain", *words, "--out", tmp_path, *flags, *["--overwrite"] * bool(flags))
        assert code == 2 and message in text
