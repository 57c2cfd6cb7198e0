"""What a value may be, and that it comes back from PostgreSQL as it went in."""

import dataclasses
import enum
import json
import random
import struct
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from iii_pgqueue import InvalidInput, codec
from iii_pgqueue.db import receipts


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Line:
    price: Decimal
    colour: Colour


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


def random_value(rng, depth=0):
    match rng.randrange(7 if depth < 4 else 5):
        case 0:
            return rng.choice([None, True, False])
        case 1:
            return rng.randrange(-(10 ** rng.randrange(40)), 10 ** rng.randrange(40))
        case 2:
            (number,) = struct.unpack("d", rng.randbytes(8))
            return number if number - number == 0 else 0.5
        case 3 | 4:
            return random_text(rng)
        case 5:
            return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {random_text(rng): random_value(rng, depth + 1) for _ in range(rng.randrange(4))}


def random_text(rng):
    pieces = [
        "\\",
        '"',
        "u0000",
        "1e+30",
        "\n",
        "\t",
        "\r",
        "[",
        "{",
        "%s",
        "é",
        "🎉",
        "\u2028",
        "'",
    ]
    return "".join(rng.choices(pieces, k=rng.randrange(6)))


def test_random_values_survive_as_payload_state_and_result(iii):
    rng = random.Random(1)
    values = [random_value(rng) for _ in range(1500)]

    @iii.function("echo")
    def echo(payload):
        iii.state.set("values", f"{payload[0]:05}", payload[1])
        return payload[1] if payload[0] < 200 else None

    made = echo.enqueue_many(enumerate(values))
    iii.run(burst=True)

    def exactly(value):
        return json.dumps(value, sort_keys=True)  # tells 1 from 1.0 and True

    assert exactly(iii.state.list("values")) == exactly(values)
    assert exactly([iii.wait(receipt) for receipt in made[:200]]) == exactly(values[:200])


def test_depth_is_counted_whatever_the_strings_hold():
    def depth(value):
        if not isinstance(value, list | dict):
            return 0
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)

    rng = random.Random(2)
    for _ in range(300):
        value = random_value(rng)
        for _ in range(100 - depth(value)):
            value = rng.choice([[random_text(rng), value], {random_text(rng): value}])
        codec.encode(value, "it")
        with pytest.raises(InvalidInput, match="100 levels"):
            codec.encode([random_value(rng), value], "it")


def test_other_types_become_json():
    moment, id = datetime(2030, 1, 2, 3, 4, tzinfo=UTC), uuid.UUID(int=5)
    value = [moment, date(2030, 1, 2), id, Line(Decimal("1.10"), Colour.RED), (1, 2)]
    assert codec.decode(codec.encode(value, "it")) == [
        "2030-01-02T03:04:00+00:00",
        "2030-01-02",
        str(id),
        {"price": "1.10", "colour": "red"},
        [1, 2],
    ]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: float("nan"), "NaN"),
        (lambda: [float("-inf")], "infinity"),
        (lambda: "a\0", "NUL"),
        (lambda: {"\\\0": 1}, "NUL"),
        (lambda: "\ud800", "surrogate"),
        (lambda: {1}, "type set"),
        (lambda: b"x", "type bytes"),
        (lambda: {(1, 2): 3}, "keys must be"),
        (lambda: "é" * 2**19, "1 MiB"),
        (lambda: nested(101), "100 levels"),
        (lambda: nested(100_000), "100 levels"),
        (circular, "circular"),
    ],
)
def test_a_refused_value_leaves_the_callers_transaction_usable(iii, db, make, cause):
    with db.connect() as connection:
        with pytest.raises(InvalidInput, match=cause):
            iii.enqueue("f", make(), queue="default", connection=connection)
        iii.enqueue("f", 1, queue="default", connection=connection)
    assert db.column("select payload from iii.job_status") == [1]


@pytest.mark.parametrize(
    "value",
    [nested(100), ["[" * 500, [[]] * 500], "x" * (2**20 - 2), "\\u0000", 2**70, 1e23],
    ids=["deep", "wide", "large", "escape", "integer", "float"],
)
def test_values_at_the_limits_come_back(iii, value):
    stored = iii.job(iii.enqueue("f", value, queue="default")).payload
    assert (stored, type(stored)) == (value, type(value))


@pytest.mark.parametrize("name", ["", "é" * 257, "a\0", "\udc80", None, 1.5, True])
def test_bad_names_are_refused(name):
    with pytest.raises(InvalidInput, match=r"^key "):
        codec.name(name, "key")


def test_receipts_are_distinct_version_7_uuids():
    made = [receipts.new() for _ in range(2000)]
    assert len(set(made)) == 2000
    assert all(str(uuid.UUID(each)) == each and uuid.UUID(each).version == 7 for each in made)
