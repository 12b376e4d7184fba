"""Telling when a fast path may stand in for a module: only when nothing has changed what the module computes."""

from torch import nn


def runs_as(module: nn.Module, kind: type[nn.Module], methods: tuple[str, ...] = ("forward",)) -> bool:
    """Whether `module` is a `kind` whose `methods` are that class's own, with no hook around them."""
    if not isinstance(module, kind) or module._forward_hooks or module._forward_pre_hooks:
        return False
    return all(getattr(getattr(module, name), "__func__", None) is getattr(kind, name) for name in methods)


def is_exactly(module: nn.Module, kind: type[nn.Module]) -> bool:
    """For PyTorch's own layers, which a subclass can change in more ways than by its `forward`."""
    return type(module) is kind and runs_as(module, kind)
