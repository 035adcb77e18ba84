"""The facts in a communication event's `args`, whichever year's profiler wrote them."""

import math
import re
from typing import Any

import msgspec

_BYTES_BY_TYPE = {
    "float32": (4, "float"), "float64": (8, "double"), "float16": (2, "half"),
    "bfloat16": (2,), "int8": (1, "char", "signed char"), "uint8": (1, "byte", "unsigned char"),
    "int16": (2, "short", "short int"), "int32": (4, "int"), "bool": (1,),
    "int64": (8, "long", "long int", "long long", "long long int", "__int64"),
    "uint16": (2, "short unsigned int"), "uint32": (4, "unsigned int"),
    "uint64": (8, "long unsigned int"), "complex32": (4, "complexhalf", "complex<half>"),
    "complex64": (8, "complexfloat", "complex<float>"),
    "complex128": (16, "complexdouble", "complex<double>"),
}  # fmt: skip
_TYPES = {
    str(spelling): name
    for name, (_, *spellings) in _BYTES_BY_TYPE.items()
    for spelling in (name, *spellings)
}
_LARGEST_COUNT = 1 << 48
LARGEST_WORLD = 1 << 20
_WHOLE_NUMBER = re.compile(r"-?\d{1,19}", re.ASCII)


class Identity(msgspec.Struct, gc=False):
    """The arguments that differ from one event to the next."""

    correlation: int = -1
    external_id: int = msgspec.field(default=-1, name="External id")
    sequence: int = msgspec.field(default=-1, name="Seq")


def _key(name: str) -> Any:
    return msgspec.field(default=None, name=name)


class Arguments(msgspec.Struct, omit_defaults=True, gc=False):
    """The arguments that repeat from step to step. Any of them may hold anything."""

    collective: Any = _key("Collective name")
    elements_in: Any = _key("In msg nelems")
    elements_out: Any = _key("Out msg nelems")
    dtype: Any = None
    split: Any = _key("In split size")
    group: Any = _key("Process Group Name")
    group_description: Any = _key("Process Group Description")
    group_ranks: Any = _key("Process Group Ranks")
    group_size: Any = _key("Group size")
    first_rank: Any = _key("Global rank start")
    rank_stride: Any = _key("Global rank stride")
    source: Any = _key("Src Rank")
    destination: Any = _key("Dst Rank")
    dims: Any = _key("Input Dims")
    old_dims: Any = _key("Input dims")
    types: Any = _key("Input type")
    values: Any = _key("Concrete Inputs")
    finished: Any = None

    def shapes(self) -> list[Any]:
        dims = self.dims or self.old_dims
        return dims if isinstance(dims, list) else []

    def elements(self, index: int | None = None) -> int | None:
        """The elements of one input, or of all. A list of tensors counts as one input."""
        inputs = self.shapes() if index is None else self.shapes()[index : index + 1]
        total = None
        for position, shape in enumerate(inputs, index or 0):
            if shape == [] and type_name(_item(self.types, position)) is None:
                continue  # No tensor, as opposed to one with no dimensions.
            nested = isinstance(shape, list) and shape and isinstance(shape[0], list)
            for dims in shape if nested else [shape]:
                if not isinstance(dims, list) or None in map(count, dims):
                    return None
                total = (total or 0) + math.prod(map(int, dims))
        return count(total)

    def element_type(self) -> str | None:
        return type_name(self.dtype) or type_name(_item(self.types, 0))

    def value(self, index: int) -> Any:
        return _item(self.values, index)

    def members(self) -> tuple[int, ...] | None:
        """The global ranks of the event's group, if the event itself tells them all."""
        if ranks := counts(self.group_ranks):
            return ranks
        size, first, stride = map(count, (self.group_size, self.first_rank, self.rank_stride))
        if size and size < 1 << 20 and first is not None and stride:
            return tuple(range(first, first + size * stride, stride))
        return None


def count(value: Any) -> int | None:
    """A number that is whole and not negative, also where it was written as text."""
    if isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value):
        value = int(value)
    if type(value) in (int, float) and 0 <= value < _LARGEST_COUNT and value == int(value):
        return int(value)
    return None


def counts(value: Any) -> tuple[int, ...] | None:
    """A list of counts, or its text. None if the profiler shortened it with `...`."""
    if isinstance(value, str):
        value = value.strip("[] ").replace(",", " ").split()
    if not isinstance(value, list):
        return None
    numbers = tuple(number for number in map(count, value) if number is not None)
    return numbers if len(numbers) == len(value) else None


def label(value: Any) -> str | None:
    """A name, also where it was written as a number."""
    return str(value) if type(value) in (str, int) and value != "" else None


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def type_name(spelling: Any) -> str | None:
    if not isinstance(spelling, str):
        return None
    name = spelling.lower().replace("c10::", "").removeprefix("torch.")
    return name if name.startswith(("float8_", "float4_")) else _TYPES.get(name)


def size_in_bytes(elements: int | None, dtype: str | None) -> int | None:
    if elements is None or dtype is None:
        return None
    return elements * int(_BYTES_BY_TYPE.get(dtype, (1,))[0])


def _item(items: Any, index: int) -> Any:
    return items[index] if isinstance(items, list) and index < len(items) else None
