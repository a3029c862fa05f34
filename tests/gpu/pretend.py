"""A pretend GPU, so that the GPU's code path can run without one. Installing it changes PyTorch for good.

Its tensors lie in ordinary memory, but PyTorch takes them for another device's: they have no `.numpy()`, do not mix
with the CPU's, and note each operation for which a host would have to wait.
"""

import ctypes
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils import backend_registration, dlpack
from torch.utils._pytree import tree_leaves, tree_map

NAME, CAPABILITY, STREAM = "pretend", (9, 0), 77

_Generator = torch.Generator
_CPU, _PRETEND = 1, 12  # DLPack's numbers for them.
_SIZED_BY_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "_unique2", "unique_dim"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

waits = []  # The names of the operations that have made the host wait.
room = [float("inf")]  # The bytes of the largest tensor that fits.
_libraries, _dice = [], set()


def _relabelled(tensor, device):
    """The same memory, under another device's name."""
    capsule = dlpack.to_dlpack(tensor)
    ctypes.c_int32.from_address(_pointer(capsule, b"dltensor") + 8).value = device
    ctypes.c_int32.from_address(_pointer(capsule, b"dltensor") + 12).value = 0
    return torch._C._from_dlpack(capsule)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _check(name, args, kwargs, to_us):
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    if name in ("_to_copy", "copy_"):
        crosses = _is_ours(args[0]) != (to_us if name == "_to_copy" else _is_ours(args[1]))
        if crosses and not (kwargs.get("non_blocking") or args[2:] == (True,)):
            waits.append("copy")
    elif name in _INDEXING and _is_ours(args[0]):
        if any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1]):
            waits.append(name)
        if args[2:] and args[2].is_cpu and args[2].dim():
            raise RuntimeError("Expected all tensors to be on the same device, but the values are on cpu")
    elif any(tensor.is_cpu and tensor.dim() for tensor in tensors) and not name.startswith("new_"):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} also got one on cpu")
    elif name in _SIZED_BY_VALUES or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        waits.append(name)
    if kwargs.get("generator") and kwargs["generator"]._cdata not in _dice:
        raise RuntimeError("Expected a generator of the same device, but found one of cpu")


def _run(operator, *args, **kwargs):
    name, schema = operator.overloadpacket.__name__, operator._schema
    to_us = kwargs.get("device") is None or kwargs["device"].type != "cpu"
    _check(name, args, kwargs, to_us)
    plain_args, plain = tree_map(lambda value: _relabelled(value, _CPU) if _is_ours(value) else value, (args, kwargs))
    result = operator(*plain_args, **plain | ({"device": torch.device("cpu")} if "device" in plain else {}))
    if len(schema.returns) == 1 and schema.returns[0].alias_info:
        return kwargs.get("out", args[0])
    return tree_map(_adopted, result) if to_us else result


def _adopted(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.nbytes > room[0]:
        raise torch.OutOfMemoryError("The pretend GPU is out of memory.")
    return _relabelled(value, _PRETEND)


def _take_over_operators():
    library, has = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith("aten::") and not has(full_name, "CompositeImplicitAutograd"):
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not (operator.is_view or torch.Tag.inplace_view in operator.tags or name in ("_unsafe_view", "set_")):
                library.impl(operator, partial(_run, operator), "PrivateUse1")
            elif has(full_name, "CPU"):  # It changes only shapes and strides.
                library.impl(operator, partial(operator.redispatch, cpu), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # As for CUDA, a parameter that moves stays the same object.
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    _libraries.append(library)


class _Event:
    def record(self, stream):
        assert stream.cuda_stream == STREAM

    def synchronize(self):
        pass

    def __deepcopy__(self, _):
        raise TypeError("cannot pickle 'Event' object")


class _AnyGenerator(type):
    def __call__(cls, device="cpu"):
        made = _Generator()
        (_dice.discard if torch.device(device).type == "cpu" else _dice.add)(made._cdata)
        return made

    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)


def _cloned(storage, clone=torch.UntypedStorage.clone):
    if storage.device.type == "cpu":
        return clone(storage)
    return _relabelled(_relabelled(_bytes_of(storage), _CPU).clone(), _PRETEND).untyped_storage()


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (storage.nbytes(),), (1,))


def install():
    """Returns what `torch.cuda` should have instead of its own functions."""
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    _take_over_operators()
    torch.Generator, torch.UntypedStorage.clone = _AnyGenerator("Generator", (), {}), _cloned
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": lambda _: nullcontext(),
        "get_device_name": lambda _: "a pretend GPU",
        "get_device_capability": lambda _: CAPABILITY,
        "current_stream": lambda _: SimpleNamespace(cuda_stream=STREAM),
        "synchronize": lambda *_: waits.append("synchronize"),
        "Event": _Event,
    }
