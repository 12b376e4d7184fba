"""A new run's model and its finished config: from scratch, from a checkpoint, or on a pretrained backbone."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from detector import log, registry
from detector.config import load_config, merge
from detector.data.class_names import match_names
from detector.data.depth import AUTO, TOP_BITS
from detector.data.images import choose_pixel_range
from detector.data.splits import TrainingData
from detector.engine.checkpoint import Checkpoint
from detector.engine.checkpoint.ultralytics import LINEAR_SPPF
from detector.errors import UserError, abridge
from detector.loss.classes import weights_in_order
from detector.model import Detector, build_model
from detector.records import Kind, Split
from detector.schema import Config, ModelConfig
from detector.training.finetune import recipe
from detector.training.finetune.agreement import gradient_agreement
from detector.training.finetune.keeping import extend
from detector.training.finetune.new_parts import graft_new_parts, is_changed
from detector.training.finetune.restraint import NOTHING_CARRIED, Carried, plan_restraint
from detector.training.finetune.transfer import Transfer, class_outputs, transfer
from detector.training.finetune.unfusing import restore_statistics
from detector.training.processes import World

Resolve = Callable[[Mapping[str, Any]], Config]  # the user's files and flags, on top of a layer of defaults


class Beginning(NamedTuple):
    config: Config
    classes: list[str]
    model: Detector
    carried: Carried


def inherited(start: Checkpoint | None) -> dict[str, Any]:
    """What a run takes over from its starting weights' config, unless the user says otherwise."""
    if start is None:
        return {}
    old = asdict(start.config)
    left_out = ("closing", "widen_thin", "mosaic_pool")
    augment = {key: value for key, value in old["augment"].items() if key not in left_out}
    return {
        "model": old["model"],
        "loss": {"iou": old["loss"]["iou"]},
        "augment": augment,
        "train": {"imgsz": old["train"]["imgsz"]},
        "data": {"holdout": old["data"]["holdout"]},
    }


def begin(resolve: Resolve, start: Checkpoint | None, data: TrainingData, world: World) -> Beginning:
    """A model of the dataset's classes, with whatever trained weights there are for it."""
    config, classes = resolve(inherited(start)), data.train.names
    before = start.config.data.pixel_range if start else AUTO
    config.data.pixel_range = choose_pixel_range(config.data.pixel_range, data.train.images.file.tolist(), before)
    if not isinstance(config.data.pixel_range, str):
        log.info("In images of over 8 bits, values from %g to %g become black to white.", *config.data.pixel_range)
    known = _classes_of_head(start, classes) if start else []
    matches = match_names(classes, known, config.finetune.classes)
    if start:
        start.check_plugins(config.model, config.loss)
        _fit_model(config.model, start)
    model = _seeded_model(config, classes, initialise=True)
    carried = Transfer(taken=_pretrained_backbone(model), fresh=[], unused=[], new_rows={})
    rows = {row: known.index(matches[name]) for row, name in enumerate(classes) if name in matches}
    if start:
        report = transfer(model, start.weights, [rows.get(row) for row in range(len(classes))])
        if not any(name.endswith("weight") for name in report.taken):
            raise UserError("None of the tensors in --weights fits this model.")
        log.info("%s", report)
        if report.new_rows:
            _log_classes(classes, matches, "To start a new one from a known class, add finetune.classes.NEW=KNOWN")
        carried = report._replace(taken=[*carried.taken, *report.taken])
    if not carried.taken:
        return Beginning(config, classes, model, NOTHING_CARRIED)

    fitted = None
    changed = bool(start and is_changed(config.model, start, carried))
    # A pretrained backbone knows things that the start's cannot teach it.
    if start and changed and not _pretrained_backbone(model):
        fitted = graft_new_parts(model, start, carried, rows, data.train, config, world)
    unknown = [row for row in range(len(classes)) if row not in rows]
    new_rows = carried.new_rows | dict.fromkeys(class_outputs(model) & set(fitted or ()), unknown)
    carried = carried._replace(taken=[*carried.taken, *(fitted or ())], new_rows=new_rows)
    restore_statistics(model, data.train, config)
    new_share = _new_share(data.train, matches)
    rate, reason = _choose_rate(config, start, model, carried, new_share, data, world)
    config = _with_fine_tuning_defaults(resolve, config, start, rate, len(data.train), world)
    recipe.complete(config.finetune, rate, len(data.train), same_inputs=not changed or fitted is not None)
    statistics = ", and keep their batch-norm statistics" if config.finetune.keep_statistics else ""
    log.info("Carried-over tensors move at finetune.rate=%g of the full rate%s: %s.", rate, statistics, reason)
    rates = recipe.rates_by_tensor(carried.taken, fitted or [], rate, new_share)
    return Beginning(config, classes, model, plan_restraint(model, rates, new_rows, config.finetune))


def begin_keeping(resolve: Resolve, start: Checkpoint, data: TrainingData, world: World) -> Beginning:
    """The start's model, frozen, with a side branch for the dataset's new classes."""
    config, old = resolve(inherited(start)), start.config.model
    if replace(config.model, added_classes=[]) not in (replace(old, added_classes=[]), load_config().model):
        raise UserError("--keep-classes keeps the model of --weights as it is, so the config cannot describe another.")
    if any(config.finetune.classes.values()):
        raise UserError(
            "With --keep-classes no class starts from another. To merge two, `rename` one in a dataset file."
        )
    matches = match_names(data.train.names, start.classes, config.finetune.classes)
    start.check_plugins(old, config.loss)
    config.model = copy.deepcopy(old)
    if (old.head.get("type") if isinstance(old.head, dict) else old.head) == "dual":
        log.info("A side branch learns from several points for each object, so the model will need NMS from now on.")
        config.model.head = (old.head if isinstance(old.head, dict) else {}) | {"type": "distances"}
    # The frozen model must go on seeing pictures as it did, if it has been trained on deep ones.
    before = start.config.data.pixel_range
    if config.data.pixel_range == AUTO and before not in (AUTO, TOP_BITS):
        config.data.pixel_range = before
    config.data.pixel_range = choose_pixel_range(config.data.pixel_range, data.train.images.file.tolist())
    classes = extend(config, start.classes, data.train.names, matches)
    model = _seeded_model(config, classes, initialise=False)
    log.info("%s", transfer(model, start.weights, source_rows=None))
    advice = "Known classes are not trained. If one of yours means something else, add finetune.classes.NAME=null"
    _log_classes(data.train.names, matches, advice)
    config = _with_fine_tuning_defaults(resolve, config, start, 1.0, len(data.train), world)
    config.finetune.rate = 1.0
    return Beginning(config, classes, model, NOTHING_CARRIED)


def _seeded_model(config: Config, classes: list[str], initialise: bool) -> Detector:
    config.loss.weight_by_class = weights_in_order(config.loss.weight_by_class, classes)
    torch.manual_seed(config.train.seed)
    log.info("Model of %d classes: %s.", len(classes), abridge(classes))
    return build_model(config.model, len(classes), initialise)


def _with_fine_tuning_defaults(
    resolve: Resolve, config: Config, start: Checkpoint | None, rate: float, images: int, world: World
) -> Config:
    """The user's files and flags again, now over the defaults for this rate. The model stays as it was built."""
    as_from_scratch = config.finetune.rate == 1
    layer = {} if as_from_scratch else recipe.defaults(rate, images, world.size, detects=start is not None)
    if rate == 1 and (lr := _own_lr(config)) is not None and config.optimizer["type"] == "muon":
        usual = load_config().optimizer  # half of the tensors are Adam's, and they must slow down with the rest
        layer["optimizer"] = {"adam_lr": usual["adam_lr"] * min(lr / usual["lr"], 1)}
    final = resolve(merge(inherited(start), layer))
    final.model, final.train.freeze = config.model, config.train.freeze
    final.data.pixel_range, final.loss.weight_by_class = config.data.pixel_range, config.loss.weight_by_class
    return final


def _own_lr(config: Config) -> float | None:
    """The learning rate, if the user has given another than the default."""
    lr = config.optimizer.get("lr") if isinstance(config.optimizer, dict) else None
    return lr if isinstance(lr, int | float) and lr != load_config().optimizer["lr"] else None


def _classes_of_head(start: Checkpoint, names: list[str]) -> list[str]:
    """The start's classes, without those of side branches, which plain fine-tuning drops."""
    count = len(start.classes) - sum(start.config.model.added_classes)
    if dropped := [name for name in start.classes[count:] if name in names]:
        log.warning(
            "A side branch finds %s, and is dropped. To train it further, add --keep-classes.", abridge(dropped)
        )
    return start.classes[:count]


def _fit_model(model: ModelConfig, start: Checkpoint) -> None:
    """Shape the model so that all of the start's weights fit it, and none need downloading again."""
    model.added_classes, old = [], start.config.model
    # Both branches' widths go by the finest level, unless they are given. Other kinds of head have other boxes.
    head, branches = registry.as_mapping(model.head), {"class_width": "classes"}
    if head.get("type") == registry.as_mapping(old.head).get("type") and model.levels[0] != old.levels[0]:
        branches["box_width"] = "box"
    for option, branch in branches.items():
        output = start.weights.get(f"head.{old.levels[0]}.{branch}.2.weight")
        if output is not None and registry.has_option("head", head, option):
            model.head = head = {option: output.shape[1]} | head

    ours, theirs = registry.as_mapping(model.backbone), old.backbone
    if isinstance(theirs, dict):
        if ours.get("pretrained"):
            model.backbone = ours | {"pretrained": ours.get("name") != theirs.get("name")}
        # Some releases of Ultralytics gave YOLOv8 and YOLO11 this SPPF. Its tensors fit the usual one too.
        if theirs.get("sppf") == LINEAR_SPPF and ours.get("type") == theirs.get("type"):
            model.backbone = {"sppf": dict(LINEAR_SPPF)} | ours


def _pretrained_backbone(model: Detector) -> list[str]:
    """The tensors of a backbone that says that it came with trained weights."""
    return list(model.backbone.state_dict(prefix="backbone.")) if getattr(model.backbone, "pretrained", False) else []


def _log_classes(names: list[str], matches: Mapping[str, str], advice: str) -> None:
    groups = {
        "Classes that the weights know": [name for name, source in matches.items() if name == source],
        "Known by another name": [f"{name} from {source}" for name, source in matches.items() if name != source],
        "New classes": [name for name in names if name not in matches],
    }
    for title, members in groups.items():
        if members:
            log.info("  %s: %s", title, abridge(members, 100))
    if groups["New classes"]:
        log.info("  %s", advice)


def _new_share(split: Split, matches: Mapping[str, str]) -> float:
    """The share of the boxes whose class the weights don't know."""
    is_new = np.array([name not in matches for name in split.names])
    return float(is_new[split.boxes.classes[split.boxes.kind == Kind.OBJECT]].mean())


def _choose_rate(
    config: Config,
    start: Checkpoint | None,
    model: Detector,
    carried: Transfer,
    new_share: float,
    data: TrainingData,
    world: World,
) -> tuple[float, str]:
    """The share of the full rate for carried-over tensors, and why."""
    if config.finetune.rate is not None:
        return config.finetune.rate, "that was asked for"
    if _own_lr(config) is not None:
        return 1.0, "optimizer.lr was given"
    kernels = [name for name, own in model.named_parameters() if own.ndim > 1 and own.requires_grad]
    kernels = [name for name in kernels if name in carried.taken and name not in carried.new_rows]
    if start is None or not kernels:
        return recipe.BACKBONE_RATE, "only the backbone is pretrained"
    # Images that the weights have learned by heart would make them look finished.
    if not new_share and data.train_keys.among(start.trained_on).mean() > 0.5:
        before = start.config.finetune.rate
        return min(1.0 if before is None else before, recipe.MOST_RATE), "this run goes on with the same images"
    agreement = world.gather(gradient_agreement(model, kernels, data.train, config, world.device))[0]
    reason = (
        f"gradients agree by {agreement:.2f} between training images, and {new_share:.0%} of boxes are of new classes"
    )
    return recipe.rate_for(agreement, new_share), reason
