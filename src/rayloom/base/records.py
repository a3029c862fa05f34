"""Storing plain dataclasses as JSON inside pydantic models, and versioned records."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import numpy as np
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, create_model
from pydantic_core import CoreSchema, core_schema

from rayloom.base.errors import RayloomError, explained

Record = TypeVar("Record", bound=BaseModel)

# The record of each kind of model, by which its folder is known without importing PyTorch.
MODEL_FILES = RUN_FILE, BAKE_FILE, STUDENT_FILE, EDIT_FILE = "run.json", "bake.json", "student.json", "edit.json"
FIT_FILE = "fit.json"
DAMAGED = "It is damaged. Restore it from a copy, or make it again."


class Stored:
    """`Annotated[T, Stored()]` stores a dataclass by its fields, matrices as lists, and rebuilds it with its checks."""

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        hints = get_type_hints(kind)
        fields: dict[str, Any] = {
            field.name: (
                list[list[float]] if hints[field.name] is np.ndarray else hints[field.name],
                ... if field.default is dataclasses.MISSING else field.default,
            )
            for field in dataclasses.fields(kind)
        }
        twin = create_model(kind.__name__, __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)

        def rebuild(value: Any) -> Any:
            return value if isinstance(value, kind) else kind(**dict(twin.model_validate(value)))

        def take_apart(value: Any) -> dict[str, Any]:
            parts = {name: getattr(value, name) for name in fields}
            return {name: part.tolist() if isinstance(part, np.ndarray) else part for name, part in parts.items()}

        serialization = core_schema.plain_serializer_function_ser_schema(take_apart)
        return core_schema.no_info_plain_validator_function(rebuild, serialization=serialization)


class _Versioned(BaseModel):
    format: int


def holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in MODEL_FILES)


def refuse_splat_file(path: Path) -> None:
    if path.is_file() and path.suffix.lower() in (".ply", ".spz"):
        raise RayloomError(f"{path} is a file. If it holds Gaussians, `rayloom import` makes a model of them.")


def checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def read_checksummed(path: Path, remedy: str = DAMAGED) -> bytes:
    """Read a file whose stem ends with its `checksum`. `remedy` is for one that cannot be read at all."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise RayloomError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    if checksum(content) != path.stem[-8:]:
        raise RayloomError(f"{path} does not match its checksum. {DAMAGED}")
    return content


def write_record(path: Path, record: BaseModel) -> None:
    path.write_bytes(record.model_dump_json(indent=1).encode())


def read_record(path: Path, kind: type[Record], newest_format: int, remedy: str = DAMAGED) -> Record:
    """Read and check a JSON record whose key `format` is its version."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise RayloomError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    return parsed_record(path, text, kind, newest_format, remedy)


def parsed_record(
    path: Path, text: str | bytes, kind: type[Record], newest_format: int, remedy: str = DAMAGED
) -> Record:
    """`read_record`, for `text` that was found in the file `path`."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RayloomError(f"{path} is not valid JSON: {error}. {remedy}") from None
    with explained(path, remedy):
        if (found := _Versioned.model_validate(content).format) > newest_format:
            raise RayloomError(f"{path} has format {found}, from a newer Rayloom. Upgrade Rayloom to open it.")
        try:
            return kind.model_validate(content)
        except RayloomError as error:
            raise RayloomError(f"{path}: {error} {remedy}") from None
