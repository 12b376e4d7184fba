import copy
import math
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from detector.config import load_config
from detector.data.dataset import Dataset
from detector.loader.batches import Batches, Request
from detector.loader.store import ImageStore
from detector.loss import pack_targets
from detector.model import Detector
from detector.structures import Batch, Targets
from detector.training.optimisers import muon
from detector.training.orthogonal import PaddedGroups, orthogonalise
from detector.training.processes import World
from detector.training.step import Step
from detector.training.wrappers import Compiled, InParts, Replayed
from tests.helpers import QUICK


@pytest.fixture
def batches(few_shapes):
    split, pack = Dataset(few_shapes).split("train"), partial(pack_targets, strides=[8, 16, 32], tiny_boxes=True)
    source = Batches(split, ImageStore(split.images, 64), load_config(), pack, range(4))
    return [source[Request(epoch, 0, 64, True)] for epoch in range(12)]


def make_step(*overrides, names=(), device="cpu"):
    torch.manual_seed(0)
    config = load_config(names, [*QUICK, "train.precision=float32", *overrides])
    return Step(Detector(config.model, 3), config, World(torch.device(device)), 4)


def take(step, batch, lr_factor, update=True, run=None):
    """One step as the loop takes it, through a wrapper if `run` is one. Returns the terms as a vector."""
    if update:
        step.prepare_update(lr_factor)
    return torch.stack(list((run or step)(batch.to(step.device), update).values()))


def flat(model):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])


class NoWaiting(TorchDispatchMode):
    """Fails on any operator whose result the host must wait for."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        indexing = "index" in function.__name__
        masks = (
            [own for own in args[1] if own is not None and own.dtype == torch.bool]
            if indexing and isinstance(args[1], list)
            else []
        )
        assert not masks and torch.Tag.data_dependent_output not in function.tags, function
        assert indexing or torch.Tag.dynamic_output_shape not in function.tags, function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("names", [[], ["stock"], ["enhanced-yolov8n", "lsod-yolov8n"]], ids=str)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_the_whole_step_never_waits_on_the_device(batches, names, precision):
    step = make_step(f"train.precision={precision}", "model.levels=[p3,p4,p5]", "model.neck=pan", names=names)
    with NoWaiting():
        terms = take(step, batches[0], 1.0)
    assert terms.isfinite().all()
    with pytest.raises(AssertionError), NoWaiting():
        terms.sum().item()


def test_model_and_loss_run_on_fake_tensors(batches):
    step = make_step()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        images, *targets = map(mode.from_tensor, (batches[0].images, *batches[0].targets))
        terms = step.learner(Batch(images, Targets(*targets)))
        gradients = torch.autograd.grad(sum(terms.values()), step.trainable)
    assert list(terms) == ["box", "class", "dfl"]
    assert [own.shape for own in gradients] == [own.shape for own in step.trainable]


@pytest.mark.slow
def test_model_and_loss_compile_with_no_graph_break(batches, caplog):
    torch.compiler.reset()
    compiled, eager = make_step("optimizer=sgd"), make_step("optimizer=sgd")
    run = Compiled(compiled, compiled, fullgraph=True, backend="aot_eager")
    for batch in batches[:3]:
        torch.testing.assert_close(take(compiled, batch, 0.01, run=run), take(eager, batch, 0.01), rtol=1e-3, atol=1e-3)
    assert "goes on without it" not in caplog.text


def test_a_failed_compilation_is_said_and_training_goes_on(batches, caplog):
    def broken(*_):
        raise OSError("no compiler")

    torch.compiler.reset()
    step = make_step()
    run = Compiled(step, step, backend=broken)
    assert take(step, batches[0], 1.0, run=run).isfinite().all() and "goes on without it" in caplog.text


def test_accumulation_and_clipping_by_hand(batches):
    step = make_step("optimizer={type: sgd, lr: 0.1, momentum: 0, weight_decay: 0}", "train.clip_norm=2")
    twin, before = copy.deepcopy(step.learner), flat(step.model)
    for batch in batches[:2]:
        sum(twin(batch).values()).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in twin.parameters()])
    take(step, batches[0], 0.5, update=False)
    assert torch.equal(flat(step.model), before)
    take(step, batches[1], 0.5)
    torch.testing.assert_close(flat(step.model), before - 0.05 * 2 * gradient / gradient.norm(), atol=1e-5, rtol=1e-4)


def test_the_loss_is_multiplied_by_the_batch(batches):
    step = make_step()
    twin = copy.deepcopy(step.learner)
    sum(twin(batches[0]).values()).backward()
    take(step, batches[0], 1.0, update=False)
    torch.testing.assert_close(step.model.head.p3.classes[2].bias.grad, 4 * twin.model.head.p3.classes[2].bias.grad)


def test_ema_by_hand(batches):
    step = make_step("train.ema_decay=0.9", "train.ema_ramp=2")
    expected = flat(step.model)
    for updates, batch in enumerate(batches[:3], 1):
        take(step, batch, 1.0)
        expected = torch.lerp(flat(step.model), expected, 0.9 * (1 - math.exp(-updates / 2)))
    torch.testing.assert_close(flat(step.averaged.model), expected)


@pytest.mark.parametrize(
    ("overrides", "momentum"), [([], 1), (["train.ema_decay=0"], 0.1), (["train.ema_span=0"], 0.1)]
)
def test_statistics_are_smoothed_once(overrides, momentum):
    assert make_step(*overrides).model.backbone.stem.norm.momentum == momentum


def test_the_average_reaches_back_a_share_of_the_run(batches):
    step = make_step("train.ema_span=0.5")
    expected = None
    for batch, share in zip(batches, (1, 1 / 1.5, 1 / 2, 1 / 2.5), strict=False):
        take(step, batch, 1.0)
        live = torch.cat([flat(step.model), step.model.backbone.stem.norm.running_var])
        expected = live if expected is None else torch.lerp(expected, live, share)
    averaged = torch.cat([flat(step.averaged.model), step.averaged.model.backbone.stem.norm.running_var])
    torch.testing.assert_close(averaged, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shape", [(2, 16, 64), (2, 64, 16)])
def test_orthogonalising_keeps_the_directions_and_evens_the_lengths(shape):
    matrices = torch.randn(shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalise(matrices, 4) @ right.mT
    lengths = core.diagonal(dim1=1, dim2=2)
    assert (core - lengths.diag_embed()).abs().max() < 1e-3 and lengths.min() > 0.6 and lengths.max() < 1.25


def test_muon_matches_torchs_own_optimisers():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(4, 48, 3, bias=False), torch.nn.BatchNorm2d(48), torch.nn.Conv2d(48, 2, 3)
    )
    model.to(memory_format=torch.channels_last)
    twins = [parameter.detach().clone().contiguous() for parameter in model.parameters()]
    twins[0] = twins[0].flatten(1)
    ours = muon(model, torch.float32, lr=0.02, momentum=0.9, weight_decay=0.5, adam_lr=0.01, steps=4)
    groups = [{"params": [twin], "lr": 0.01 if twin.ndim == 1 else 0.01 * 8 / (48 * 9)} for twin in twins[1:]]
    theirs = [torch.optim.Muon(twins[:1], 0.02, 0.5, 0.9, ns_steps=4), torch.optim.Adam(groups, betas=(0.9, 0.99))]
    for _ in range(3):
        for parameter, twin in zip(model.parameters(), twins, strict=True):
            parameter.grad = torch.randn_like(parameter)
            twin.grad = parameter.grad.reshape(twin.shape).contiguous().clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for parameter, twin in zip(model.parameters(), twins, strict=True):  # torch iterates in bfloat16
        torch.testing.assert_close(
            parameter.detach().reshape(twin.shape), twin, atol=1e-3 if twin.ndim == 2 else 1e-6, rtol=0
        )


def test_one_step_moves_deformable_offsets_by_a_fraction_of_a_cell_and_the_head_at_full_rate():
    model = Detector(load_config(["yolov8n-dcn"]).model, 3)
    offsets, output = model.backbone.p5.block.bottlenecks[0].first.offsets_and_masks, model.head.p3.classes[2].weight
    before = output.detach().clone()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    muon(model, torch.float32).step()  # Adam's first step is its rate, 0.02
    assert offsets(torch.ones(1, 128, 3, 3)).abs().max().item() == pytest.approx(0.02 * (8 + 1), rel=1e-3)
    torch.testing.assert_close(output.detach(), before - 0.02)


@pytest.mark.parametrize("optimizer", ["muon", "sgd", "adamw"])
def test_an_overflow_in_float16_skips_the_step(batches, optimizer):
    step = make_step("train.precision=float16", f"optimizer={optimizer}")
    step.scaler, before = torch.amp.GradScaler("cpu", init_scale=2.0**60, backoff_factor=2.0**-60), flat(step.model)
    take(step, batches[0], 1.0)
    assert torch.equal(flat(step.model), before)
    take(step, batches[0], 1.0)
    assert flat(step.model).isfinite().all() and not torch.equal(flat(step.model), before)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_on_a_gpu_the_step_does_not_synchronise(batches, precision):
    step = make_step(f"train.precision={precision}", device="cuda")
    take(step, batches[0], 1.0)
    batch = batches[1].to(step.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = take(step, batch, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms.isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", ["muon", "sgd", "adamw"])
def test_a_replayed_step_equals_an_eager_one(batches, optimizer):
    graphed, eager = (make_step(f"optimizer={optimizer}", device="cuda") for _ in range(2))
    run = Replayed(graphed, graphed)
    for index, batch in enumerate(batches):
        replayed = take(graphed, batch, 0.001 * index, run=run)
        torch.testing.assert_close(replayed, take(eager, batch, 0.001 * index), rtol=0.02, atol=0.02)
    assert run.graphed.graphs
    torch.testing.assert_close(flat(graphed.averaged.model), flat(eager.averaged.model), atol=2e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_padded_groups_equal_each_matrix_by_itself(seed):
    torch.manual_seed(seed)
    matrices = [torch.randn(shape) for shape in torch.randint(1, 90, (12, 2)).tolist()]
    groups = PaddedGroups([matrix.shape for matrix in matrices], torch.device("cpu"))
    expected = [orthogonalise(matrix[None], 3)[0] for matrix in matrices]
    torch.testing.assert_close(groups.orthogonalise(matrices, 3, torch.float32), expected, atol=1e-4, rtol=0)
    assert len(groups.groups) <= 3


def test_a_batch_in_parts_takes_the_step_of_accumulated_batches(batches):
    parted, accumulated = make_step("optimizer=sgd"), make_step("optimizer=sgd")

    def cramped(batch, update):
        terms = parted(batch, update)  # The failure leaves gradients behind.
        if len(batch.images) > 2:
            raise torch.OutOfMemoryError
        return terms

    take(parted, batches[0], 1.0, run=InParts(cramped, parted))
    take(accumulated, batches[0].part(slice(0, 2)), 1.0, update=False)
    take(accumulated, batches[0].part(slice(2, 4)), 1.0)
    assert torch.equal(flat(parted.model), flat(accumulated.model))


def test_adamw_from_a_gpu_goes_on_on_a_cpu(batches):
    step = make_step("optimizer=adamw")
    state = step.state_dict()
    for group in state["optimizer"]["param_groups"]:
        group["capturable"] = True
    step.load_state_dict(state, step.averaged.model.state_dict())
    assert not step.optimizer.param_groups[0]["capturable"] and take(step, batches[0], 1.0).isfinite().all()
