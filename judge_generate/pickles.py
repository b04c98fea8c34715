"""Reads the data in a pickle without importing or calling anything that it names."""

import pickle
from io import BytesIO
from typing import Any

import numpy as np

NUMBER_TYPES = {"b1", "i1", "i2", "i4", "i8", "u1", "f2", "f4", "f8"}


class Inert:
    """Stands in for whatever a pickle would build or call, and only records how."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": name})


def load_inert(content: bytes) -> Any:
    return InertUnpickler(BytesIO(content)).load()


def as_array(value: Any) -> np.ndarray:
    """The float64 values of a pickled NumPy array or scalar, or of plain numbers."""
    if not isinstance(value, Inert):
        return np.array([as_array(each) for each in value]) if isinstance(value, list) else np.array(float(value))
    if value.name == "_reconstruct":
        _, shape, dtype, is_fortran, data = value.state
        order = "F" if is_fortran else "C"
    elif value.name == "_frombuffer":
        data, dtype, shape, order = value.arguments[:4]
    elif value.name == "scalar":
        (dtype, data), shape, order = value.arguments, (), "C"
    else:
        raise TypeError(f"{value.name} is not an array")
    if dtype.arguments[0] not in NUMBER_TYPES:
        raise TypeError(f"an array holds {dtype.arguments[0]!r}, not numbers")
    if isinstance(data, Inert):  # protocol 2 writes bytes as a call that encodes a string
        data = data.arguments[0].encode("latin1")
    numbers = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
    return numbers.reshape(shape, order="F" if order == "F" else "C").astype(np.float64)
