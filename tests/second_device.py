"""A device called `pretend`, for a machine that has none. It computes on the CPU, and refuses to mix with it.

Registering it cannot be undone, and changes PyTorch's defaults. So only a process of its own imports it.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
COPIES = (aten._to_copy.default, aten.copy_.default)
# Like CUDA, it takes indices from the host.
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


@dataclass
class Tally:
    operations: Counter = field(default_factory=Counter)  # by name, without views and allocations
    dtypes: set = field(default_factory=set)
    uploads: int = 0
    reads: int = 0  # each makes the host wait
    inputs: list = field(default_factory=list)  # the shape of each batch of pictures that reaches a convolution
    most_images: int | None = None  # a larger batch runs out of memory


tally = Tally()


def tallied(function, arguments, most_images):
    """What a function returns, and what the device did meanwhile."""
    vars(tally).update(vars(Tally(most_images=most_images)))
    return function(*arguments), SimpleNamespace(**vars(tally))


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


_setup_privateuseone_for_python_backend("pretend", Backend())
DEVICE = torch.device("pretend", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        tally.dtypes.add(host.dtype)
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, **layout, device=DEVICE)
        tensor.host = host.detach()
        return tensor

    # With these two, a parameter stays the same object when it is moved here, as it does on a GPU.
    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["host"])

    def __repr__(self):
        return f"OnDevice({self.dtype}, {list(self.shape)})"

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("can't convert a tensor on the second device to numpy")

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, function.name())
        if has("CompositeImplicitAutograd") and not has("CPU"):  # In inference mode, nothing has taken it apart yet.
            return function.decompose(*args, **(kwargs or {}))
        return run(function, args, kwargs or {})


def run(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim]
    indexed_from_host = function in INDEXING and isinstance(args[0], OnDevice)
    if on_host and function not in COPIES and not indexed_from_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {function} found pretend and cpu")
    target = kwargs.get("device") or (args[0].device if function in COPIES else DEVICE)
    _count(function, args, target, bool(on_host))

    host_args, host_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.host, (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    result = function(*host_args, **host_kwargs)
    if result is None or target.type == "cpu":
        return result
    if function._schema.is_mutable and function._schema.returns[0].alias_info:
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, OnDevice, result)


def _count(function, args, target, reads_host):
    name = function.overloadpacket.__name__
    indices = args[1] if function in INDEXING else ()
    by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
    shaped_by_values = torch.Tag.dynamic_output_shape in function.tags and function not in INDEXING
    if target.type == "cpu" or by_mask or shaped_by_values or torch.Tag.data_dependent_output in function.tags:
        tally.reads += 1
    elif reads_host:
        tally.uploads += 1
    if not function.is_view and "empty" not in name and name != "_unsafe_view":
        tally.operations[function.name()] += 1
    if name == "convolution" and args[0].shape[1] == 3:
        tally.inputs.append(tuple(args[0].shape))
        if tally.most_images is not None and len(args[0]) > tally.most_images:
            raise torch.OutOfMemoryError("pretend out of memory")


def _register():
    kernels, casts = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")

    def made_here(function):
        kernels.impl(function, lambda *args, **kwargs: run(function, args, kwargs), "PrivateUse1")

    for function in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start_step):
        made_here(function)
    made_here(aten.silu_backward.default)  # A GPU has a kernel for it, where other devices take it apart.
    kernels.impl(
        "_copy_from", lambda source, target, _=False: run(aten.copy_.default, (target, source), {}), "PrivateUse1"
    )

    def lowered(function):
        def call(*args):
            dtype = torch.get_autocast_dtype("pretend")
            with torch.autocast("pretend", enabled=False):
                return function(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), args))

        kernels.impl(function, call, "AutocastPrivateUse1")

    casts.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for function in (aten.conv2d.default, aten.linear.default, aten.matmul.default):
        lowered(function)
    return kernels, casts


_LIBRARIES = _register()  # What they have registered lasts as long as they do.
