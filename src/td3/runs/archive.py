"""Nested state in one .npz file, without pickle: arrays are entries, and the rest is JSON."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from td3.types import Array, StateDict
from td3.utils.files import write_atomically

ARRAY_REFERENCE = "$array"


def write_archive(path: Path, state: StateDict) -> None:
    arrays: dict[str, Any] = {}

    def externalize_array(array: Array) -> StateDict:
        name = str(len(arrays))
        arrays[name] = array
        return {ARRAY_REFERENCE: name}

    text = json.dumps(state, default=externalize_array, allow_nan=False)
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        np.savez(file, state=np.frombuffer(text.encode(), np.uint8), allow_pickle=False, **arrays)


def read_archive(path: Path, with_arrays: bool = True) -> StateDict:
    with zipfile.ZipFile(path) as archive:

        def read_entry(name: str) -> Array:
            with archive.open(f"{name}.npy") as entry:
                array = np.lib.format.read_array(entry, allow_pickle=False)
                if entry.read():  # the CRC is verified only at the end of the entry
                    raise ValueError(f"entry {name} is longer than its header states")
                return array

        def resolve_reference(node: StateDict) -> Any:
            is_reference = with_arrays and ARRAY_REFERENCE in node
            return read_entry(node[ARRAY_REFERENCE]) if is_reference else node

        state: StateDict = json.loads(read_entry("state").tobytes(), object_hook=resolve_reference)
        return state
