"""A module's tensors in a safetensors file, which carries its checksum in its name."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors import numpy as tensor_files

from rayloom.base.errors import RayloomError
from rayloom.base.records import DAMAGED, checksum, read_checksummed
from rayloom.devices.tensors import on_host

Arrays = Mapping[str, np.ndarray]


def arrays_of(method: torch.nn.Module) -> Arrays:
    """A table that is halved while it trains is stored like any other."""
    tensors = method.state_dict(keep_vars=True)
    return {name: on_host(value.float() if value.requires_grad else value) for name, value in tensors.items()}


def write_tensors(folder: Path, role: str, arrays: Arrays) -> str:
    """Returns the file's name, which begins with `role`."""
    content = tensor_files.save(dict(arrays))
    name = f"{role}-{checksum(content)}.safetensors"
    (folder / name).write_bytes(content)
    return name


def read_tensors(path: Path) -> Arrays:
    try:
        return tensor_files.load(read_checksummed(path))
    except SafetensorError as error:
        raise RayloomError(f"Cannot read {path}: {error}. {DAMAGED}") from error


def check_tensors(path: Path, found: Arrays, wanted: Arrays, record_file: str) -> None:
    """Kernels index without checks, so nothing reaches them unless it has exactly the shape that they will assume."""
    for name in sorted(found.keys() | wanted.keys()):
        ours, theirs = wanted.get(name), found.get(name)
        if ours is None or theirs is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise RayloomError(f"{path}: {name} does not fit the method and settings in {record_file}. {DAMAGED}")
        if not np.isfinite(theirs).all():
            raise RayloomError(f"{path}: {name} is not finite. {DAMAGED}")


def load_checked(module: torch.nn.Module, path: Path, found: Arrays, record_file: str) -> None:
    """Give `module` the tensors that were `found` in the file `path`, if they fit it."""
    check_tensors(path, found, arrays_of(module), record_file)
    module.load_state_dict({name: torch.from_numpy(array) for name, array in found.items()})
