"""The values that a task can take, and what a type checker makes of its calls."""

import dataclasses
import random
import re
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from typing import Annotated, Any, Literal, NamedTuple, NewType, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, SecretStr, computed_field, create_model, model_validator

from iii_pgqueue import InvalidInput, Receipt, register_worker
from support import ROOT


class Colour(Enum):
    RED = "red"
    BLUE = 2


class Size(StrEnum):
    BIG = "big"


class Level(IntEnum):
    HIGH = 3


def _moment(rng):
    moment = datetime.min + timedelta(days=400, microseconds=rng.randrange(3 * 10**17))  # noqa: DTZ901
    return moment.replace(tzinfo=rng.choice([None, UTC, timezone(timedelta(minutes=-210))]))


KEYS = {
    int: lambda rng: rng.choice([0, -1, rng.getrandbits(30), rng.getrandbits(100)]),
    str: lambda rng: "".join(rng.choices("a7\"\\\n'é😀", k=rng.randrange(6))),
    UUID: lambda rng: UUID(int=rng.getrandbits(128)),
    date: lambda rng: _moment(rng).date(),
    Size: lambda rng: Size.BIG,
}
LEAVES = KEYS | {
    bool: lambda rng: rng.random() < 0.5,
    float: lambda rng: rng.choice([1.0, 1e23, rng.uniform(-1, 1) * 10 ** rng.randrange(-99, 99)]),
    Decimal: lambda rng: Decimal(f"{rng.getrandbits(120)}e{rng.randrange(-40, 5)}"),
    datetime: _moment,
    time: lambda rng: _moment(rng).time(),
    timedelta: lambda rng: timedelta(microseconds=rng.randrange(-(10**16), 10**16)),
    bytes: lambda rng: rng.randbytes(rng.randrange(8)),
    Colour: lambda rng: rng.choice(list(Colour)),
    Level: lambda rng: Level.HIGH,
}


def shape(rng, depth, in_model=False):
    """A random annotation, and a random value of it."""
    kinds = ["list", "tuple", "dict", "set", "optional", "dataclass", "model", "typed dict"]
    kind = rng.choice(kinds[: 7 if in_model else 8]) if depth else "leaf"
    if kind == "leaf":
        # A model has its own configuration, in which bytes are UTF-8 by default.
        leaf = rng.choice([each for each in LEAVES if not (in_model and each is bytes)])
        return leaf, LEAVES[leaf](rng)
    key = rng.choice(list(KEYS))
    if kind == "set":
        return frozenset[key], frozenset(KEYS[key](rng) for _ in range(3))
    in_model = in_model or kind == "model"
    (a, x), (b, y) = (shape(rng, rng.randrange(depth), in_model) for _ in range(2))
    match kind:
        case "list":
            return list[a], [x] * rng.randrange(3)
        case "tuple":
            return tuple[a, b], (x, y)
        case "dict":
            return dict[key, a], {KEYS[key](rng): x}
        case "optional":
            return a | None, rng.choice([x, None])
        case "dataclass":
            made = dataclasses.make_dataclass("Pair", [("x", a), ("y", b)])
        case "model":
            made = create_model("Pair", x=(a, ...), y=(b, ...))
        case "typed dict":
            made = TypedDict("Pair", {"x": a, "y": b})  # noqa: UP013
    return made, made(x=x, y=y)


def echo(iii, id, annotation):
    def function(value):
        return value

    function.__annotations__ = (
        {} if annotation is ... else dict.fromkeys(["value", "return"], annotation)
    )
    return iii.task(id)(function)


def test_any_supported_value_comes_back_from_a_worker(iii):
    rng = random.Random(12)
    cases = [(leaf, make(rng)) for leaf, make in LEAVES.items() for _ in range(3)]
    cases += [shape(rng, 3) for _ in range(150)]
    receipts = iii.enqueue_all(
        echo(iii, f"t{n}", annotation).bind(value) for n, (annotation, value) in enumerate(cases)
    )
    iii.run(burst=True)
    for receipt, (annotation, value) in zip(receipts, cases, strict=True):
        result = receipt.result()
        assert (type(result), result) == (type(value), value), annotation


class Animal(BaseModel):
    name: str


class Dog(Animal):
    tricks: int


class Aliased(BaseModel, extra="forbid"):
    user_id: int = Field(validation_alias="userId", serialization_alias="uid")
    at: datetime

    @model_validator(mode="before")
    @classmethod
    def unchanged(cls, data):
        return data

    @computed_field
    def double(self) -> int:
        return self.user_id * 2


class Login(BaseModel):
    password: SecretStr


class Hidden(BaseModel):
    token: str = Field("", exclude=True)


class Basket(BaseModel):
    total: Decimal = 0


class Line(TypedDict):
    sku: str


class Point(NamedTuple):
    x: Decimal


@dataclass
class Reading:
    value: float


REPEATED_HOUR = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
ALIASED = Aliased(userId=1, at=datetime(2030, 1, 1, tzinfo=UTC))


@pytest.mark.parametrize(
    ("annotation", "value", "back"),
    [
        (float, 3, 3.0),
        (str, Size.BIG, "big"),
        (int, Level.HIGH, 3),
        (int | str, "7", "7"),
        (int | Decimal, Decimal(7), Decimal(7)),
        (date | datetime, ALIASED.at, ALIASED.at),
        (Animal | Dog, Dog(name="a", tricks=1), Dog(name="a", tricks=1)),
        (Aliased, ALIASED, ALIASED),
        (Point, Point(Decimal(1)), Point(Decimal(1))),
        (Reading, Reading(1), Reading(1.0)),
        (Basket, Basket(), Basket(total=Decimal(0))),
        (list[Receipt], [Receipt("r")], ["r"]),
        (Sequence[int], (1, 2), [1, 2]),
        (Mapping[str, int], OrderedDict(a=1), {"a": 1}),
        (Literal["a", "b"], "a", "a"),
        (NewType("Cents", int), 5, 5),
        (datetime, REPEATED_HOUR, datetime(2030, 10, 27, 1, 30, tzinfo=UTC)),
        (..., {"a": [1, 2.0, None]}, {"a": [1, 2.0, None]}),
    ],
)
def test_a_value_comes_back_as_its_annotation_says(annotation, value, back):
    call = echo(register_worker(), "t", annotation).bind(value)
    result = call.rebuild_result(call.payload["value"])
    assert (type(result), result) == (type(back), back)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (..., Decimal(1), "value: this Decimal would come back as str; annotate it"),
        (..., (1, 2), "value: this tuple would come back as list"),
        (..., {1: 2}, "value[1]: this int key would not come back"),
        (..., Size.BIG, "value: this Size would come back as str"),
        (..., Level.HIGH, "value: this Level would come back as int"),
        (Any, b"x", "value: it is not JSON"),
        (dict[str, Any], {"at": date(2030, 1, 1)}, "value.at: this date would come back as str"),
        (str | Decimal, Decimal(1), "value: this Decimal would come back as str"),
        (Animal, Dog(name="a", tricks=1), "value: this Dog would come back as Animal"),
        (Login, Login(password="x"), "value.password: this SecretStr would come back with another"),
        (Hidden, Hidden(token="x"), "value.token: this str would come back with another value"),
        (list[Line], [{"sku": "a", "note": ""}], "value[0].note: its annotation has no such key"),
        (Reading, Reading("1"), "value.value: this str would come back as float"),
        (date, ALIASED.at, "value: Input should be a valid date"),
        (Decimal, 19.99, "value: Input should be an instance of Decimal"),
        (list[float], [float("inf")], "value"),
        (list[int], ["1"], "value[0]: Input should be a valid integer"),
        (Annotated[int, Field(gt=0)], 0, "value: Input should be greater than 0"),
    ],
)
def test_a_value_that_would_come_back_changed_is_refused(annotation, value, message):
    with pytest.raises(InvalidInput, match=re.escape(f"task 't': argument {message}")):
        echo(register_worker(), "t", annotation).bind(value)


def test_a_type_checker_tells_right_calls_from_wrong():
    """The file ignores each expected error by its code, and an unused ignore is an error."""
    command = [sys.executable, "-m", "mypy", "--strict", "tests/typed_calls.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
