"""Tasks: their ids, their arguments, their results and their receipts."""

import asyncio
import copy
import importlib
import json
import pickle
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial, wraps
from typing import Any, TypedDict

import psycopg2
import pydantic
import pytest

from iii_pgqueue import InvalidInput, JobFailed, Receipt, register_worker
from iii_pgqueue.client.call import EnqueueOptions
from iii_pgqueue.db.enqueue import OPTIONS
from iii_pgqueue.testing import drain, enqueued


@dataclass
class Charge:
    invoice: int
    amount: Decimal


class Line(TypedDict):
    price: Decimal


@pytest.fixture
def offline():
    """A client for the tests that need no database."""
    return register_worker()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports source as a new module."""
    monkeypatch.syspath_prepend(tmp_path)

    def load(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        monkeypatch.setitem(sys.modules, name, None)  # so that it is forgotten after the test
        del sys.modules[name]
        return importlib.import_module(name)

    return load


def test_arguments_and_results_keep_their_types(iii, db):
    @iii.task("charge")
    def charge(invoice: int, amount: Decimal, *, when: datetime | None = None) -> Charge:
        assert when in (None, datetime(2030, 1, 1, tzinfo=UTC))
        return Charge(invoice, amount * 2)

    @iii.task
    async def total(charges: list[Charge]) -> Decimal:
        return sum(each.amount for each in charges)

    first = charge.enqueue(7, Decimal("19.99"))
    second = charge.using(priority=3).enqueue(
        8, amount=Decimal(5), when=datetime(2030, 1, 1, tzinfo=UTC)
    )
    third = asyncio.run(total.enqueue_async([Charge(1, Decimal("0.10"))] * 3))
    by_id = iii.enqueue("charge", {"invoice": 9.0, "amount": "1.5"})
    assert iii.job(first).payload == {"invoice": 7, "amount": "19.99"}
    assert [iii.job(each).priority for each in (first, second)] == [0, 3]
    iii.run(burst=True)
    assert first.result(timeout=10) == Charge(7, Decimal("39.98"))
    assert second.result() == Charge(8, Decimal(10))
    assert asyncio.run(third.result_async()) == Decimal("0.30")
    assert by_id.result() == Charge(9, Decimal(3))
    assert iii.wait(first) == {"invoice": 7, "amount": "39.98"}
    assert charge(1, Decimal(1)) == Charge(1, Decimal(2))


def test_every_kind_of_parameter_is_stored_by_name(iii):
    @iii.task
    def f(a, b=2, /, self=3, *, connection: int, delay=5, **rest: Decimal) -> str:
        return repr((a, b, self, connection, delay, rest))

    receipt = f.enqueue(1, self=4, connection=9, rest=Decimal(1), other=Decimal(2))
    assert iii.job(receipt).payload == {
        "a": 1,
        "self": 4,
        "connection": 9,
        "rest": "1",
        "other": "2",
    }
    drain(iii)
    assert receipt.result() == "(1, 2, 4, 9, 5, {'rest': Decimal('1'), 'other': Decimal('2')})"
    with pytest.raises(InvalidInput, match=r"\bb\b.*position"):
        f.bind(1, b=Decimal(1), connection=1)


def test_a_bad_argument_is_named_and_leaves_the_transaction_usable(iii, db):
    @iii.task("charge")
    def charge(invoice: int, lines: list[Line] = (), note: str = "", extra=None): ...

    with db.connect() as connection:
        ours = charge.using(connection=connection)
        for args, kwargs, message in [
            (["7"], {}, "argument invoice: expected int, not str"),
            ([True], {}, "argument invoice: expected int, not bool"),
            ([7, [{"price": 1.5}]], {}, r"argument lines\[0\].price: "),
            ([7], {"note": "\0"}, "argument note holds a NUL"),
            ([7], {"note": "x" * 2**20}, "argument note has 1,048,578 bytes"),
            ([7], {"extra": [Decimal(1)]}, r"argument extra\[0\]: this Decimal would come back"),
            ([7], {"extra": float("nan")}, "argument extra is not JSON"),
            ([], {}, "missing a required argument: 'invoice'"),
            ([7], {"invoice": 7}, "multiple values for argument 'invoice'"),
            ([7], {"delay": 7}, r"got an unexpected keyword argument 'delay'.*using\(delay="),
            ([1, [], "", None, 5], {}, "too many positional arguments"),
        ]:
            with pytest.raises(InvalidInput, match=f"^task 'charge': {message}"):
                ours.enqueue(*args, **kwargs)
        ours.enqueue(7)
        assert db.count("iii.job_status") == 0
    assert db.column("select payload from iii.job_status") == [{"invoice": 7}]


def test_an_old_backlog_runs_with_a_new_defaulted_parameter(iii, db):
    old = register_worker(db.url)

    @old.task("greet")
    def before(name: str, greeting: str = "Hi"): ...

    @iii.task("greet")
    def after(name: str, greeting: str = "Hello", tip: Decimal = Decimal(1)) -> str:
        return f"{greeting} {name} {tip}"

    receipt = before.enqueue("Ada")
    old.shutdown()
    drain(iii)
    assert iii.wait(receipt) == "Hello Ada 1"


def test_what_cannot_succeed_is_dead_at_once(iii, db):
    @iii.task("t")
    def t(n: int, charge: Charge | None = None) -> Charge:
        return [Charge(1, "1.5"), None, {1}][n]

    errors = {
        "stored argument n: expected int, not str": {"n": "x"},
        "stored argument charge.amount: Field required": {"n": 0, "charge": {"invoice": 1}},
        "the payload lacks 'n' and has 'm', which is no parameter": {"m": 1},
        "the payload must be an object keyed by parameter name, not list": [1],
        "result.amount: this str would come back as Decimal": {"n": 0},
        "result: Input should be an instance of Charge": {"n": 1},
    }
    receipts = iii.enqueue_many("t", errors.values())
    iii.run(burst=True)
    for receipt, error in zip(receipts, errors, strict=True):
        with pytest.raises(JobFailed) as failure:
            receipt.result()
        assert failure.value.error == f"task 't': {error}"
        assert db.outcomes(receipt) == ["rejected"]


def test_a_call_copies_its_arguments_and_keeps_its_options(iii):
    @iii.task("t")
    def t(items: list[int]): ...

    @iii.on_enqueue
    def note(request):
        request.metadata["seen"] = request.payload

    items, metadata = [1], {"a": 1}
    call = t.using(priority=1, metadata=metadata).using(priority=2).bind(items)
    items.append(2)
    metadata.clear()
    assert (call.function_id, call.queue, call.payload) == ("t", "default", {"items": [1]})
    assert call.options == {"priority": 2, "metadata": {"a": 1}}
    assert t.bind([]).options == {}
    assert call.enqueue() != call.enqueue()
    assert [job.metadata for job in enqueued(iii)] == [{"a": 1, "seen": {"items": [1]}}] * 2
    with pytest.raises(InvalidInput, match="delay must be"):
        t.using(delay=-1)
    with pytest.raises(TypeError, match=r"'countdown' is not an option of an enqueue.* delay,"):
        t.using(countdown=1)


def test_a_slip_is_told_what_to_write_instead(iii):
    class Order(pydantic.BaseModel):
        id: int

    @iii.task
    def move(source: int, target: int): ...

    with pytest.raises(InvalidInput, match=r"missing .* 'target'.* pass \*\*payload"):
        move.enqueue({"source": 1, "target": 2})
    with pytest.raises(InvalidInput, match=r"type Order; pass its model_dump"):
        iii.publish("orders", Order(id=1))
    assert set(OPTIONS) == EnqueueOptions.__optional_keys__


def test_a_receipt_is_text_to_everything_else(iii, db):
    @iii.task
    def follow(typed: str, untyped, many: list[str]): ...

    receipt = follow.enqueue("", "", [])
    assert isinstance(receipt, Receipt)
    for twin in (pickle.loads(pickle.dumps(receipt)), copy.copy(receipt), copy.deepcopy(receipt)):
        assert (type(twin), twin) == (str, receipt)
    assert json.dumps({receipt: receipt}) == f'{{"{receipt}": "{receipt}"}}'
    assert follow.bind(receipt, receipt, [receipt]).payload["many"] == [receipt]
    assert db.count("iii.job_status where id = %s and id = any(%s)", receipt, [receipt]) == 1
    connection = psycopg2.connect(db.url)
    with connection.cursor() as cursor:
        cursor.execute("select status from iii.job_status where id = %s", [receipt])
        assert cursor.fetchall() == [("queued",)]
    connection.close()


def test_annotations_may_be_text_and_name_later_or_local_classes(module):
    jobs = module(
        "later_jobs",
        """
        from __future__ import annotations
        from dataclasses import dataclass
        from decimal import Decimal
        from typing import TYPE_CHECKING, NotRequired, TypedDict
        from iii_pgqueue import register_worker
        if TYPE_CHECKING:
            from uuid import UUID
        iii = register_worker()

        @dataclass
        class Early:
            later: Tree

        @iii.task
        def nested(early: Early): ...
        @iii.task
        def walk(tree: Tree) -> list[Tree]: ...
        @iii.task
        def hidden(n: int, key: UUID): ...
        @iii.function("late")
        def late(order: Late): ...
        @iii.function("unknowable")
        def unknowable(key: UUID): ...

        class Tree(TypedDict):
            price: Decimal
            children: NotRequired[list[Tree]]

        @dataclass
        class Late: ...

        def factory():
            @dataclass
            class Local:
                price: Decimal
            @iii.task
            def local(value: Local): ...
            return local.bind(Local(Decimal(1)))
        """,
    )
    tree = {"price": Decimal(1), "children": [{"price": Decimal(2)}]}
    stored = {"price": "1", "children": [{"price": "2"}]}
    assert jobs.walk.bind(tree).payload == {"tree": stored}
    assert jobs.walk.bind(tree).rebuild_result([stored]) == [tree]
    assert jobs.nested.bind(jobs.Early(tree)).payload == {"early": {"later": stored}}
    assert jobs.factory().payload == {"value": {"price": "1"}}
    with pytest.raises(InvalidInput, match=r"hidden': the annotation of key .*TYPE_CHECKING"):
        jobs.hidden.bind(1, None)
    for _ in range(2):
        with pytest.raises(InvalidInput, match=r"will hold no Late: use @iii\.task"):
            jobs.late.bind({})
    assert jobs.unknowable.bind("k").payload == "k"


def test_tasks_and_functions_pickle_by_name_and_survive_a_reload(module):
    client = module("the_client", "import iii_pgqueue; iii = iii_pgqueue.register_worker()")
    jobs = module(
        "pickled_jobs",
        """
        from the_client import iii
        @iii.task
        def t(n: int): "Its docstring."
        @iii.function("f")
        def f(payload): ...
        iii.function("lambda")(lambda payload: 1)
        """,
    )
    assert (jobs.t.id, jobs.t.__doc__) == ("pickled_jobs.t", "Its docstring.")
    for each in (jobs.t, jobs.f):
        assert pickle.loads(pickle.dumps(each)) is each
        twin = pickle.loads(pickle.dumps(each.using(delay=1).using(priority=2)))
        assert twin.bind(1).options == {"delay": 1, "priority": 2}
    before = client.iii.internals.registry.handlers["lambda"]
    importlib.reload(jobs)
    assert client.iii.internals.registry.handlers["lambda"] is not before


def test_a_script_has_the_ids_of_its_module_and_loads_only_what_it_needs(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").touch()
    source = """
        import sys
        import iii_pgqueue
        @iii_pgqueue.register_worker().task
        def send(n: int, text: str | None, ratio: float, flag: bool, other) -> None: ...
        send.bind(1, None, 2, True, {"a": [1]})
        heavy = {"pydantic", "django", "flask", "sqlalchemy", "fastapi", "alembic", "werkzeug"}
        print(send.id, *heavy & sys.modules.keys())
    """
    for path in ("jobs.py", "shop/jobs.py"):
        (tmp_path / path).write_text(textwrap.dedent(source))

    def output(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)

    assert output("jobs.py") == "jobs.send\n"
    assert output("shop/jobs.py") == output("-m", "shop.jobs") == "shop.jobs.send\n"


def test_what_cannot_be_a_task_is_refused(offline):
    class Model: ...

    def star(*ids): ...
    def model(user: Model): ...
    def result() -> list[Model]: ...
    def generator():
        yield

    for function, message in [
        (star, r"takes \*ids"),
        (model, "annotation of user: Model can't be stored"),
        (result, "annotation of its result: list.*Model.* can't be stored"),
        (generator, "has a `yield`"),
        (lambda: 1, "needs an id"),
        (partial(star), "needs an id"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            offline.task(function)


def test_two_handlers_cannot_share_an_id(offline):
    class Sender:
        def __call__(self, payload): ...
        def send(self, payload): ...

    def scale(factor, payload): ...
    def closure(n):
        def handler(payload):
            return n

        return handler

    for n, (first, second) in enumerate(
        [
            (partial(scale, 1), partial(scale, 2)),
            (lambda _: 1, lambda _: 2),
            (Sender(), Sender()),
            (Sender().send, Sender().send),
            (closure(1), closure(2)),
        ]
    ):
        for register in (offline.function(f"f{n}"), offline.task(f"t{n}")):
            register(first)
            register(first)
            with pytest.raises(InvalidInput, match="is already registered"):
                register(second)


def test_an_applications_factory_may_run_twice(offline):
    def create_app(answer):
        @offline.function("f")
        def handler(_):
            return answer

    create_app(1)
    create_app(2)
    assert offline.trigger({"function_id": "f", "payload": None}) == 2


def test_a_function_written_like_a_task_is_refused(offline):
    def two(invoice_id, notify): ...
    def none(): ...
    def keyword(payload, *, notify): ...
    def record(charge: Charge): ...
    def money(amount: Decimal | None): ...
    def nested(lines: "list[Line]"): ...

    for function in (two, none, keyword, record, money, nested):
        with pytest.raises(InvalidInput, match=r"use @iii\.task"):
            offline.function("f")(function)


def test_a_function_of_plain_json_is_accepted(iii):
    class Order(TypedDict):
        id: int

    def converting(function):
        @wraps(function)
        def wrapper(charge):
            return function(Charge(**charge), "injected")

        return wrapper

    def typed(order: Order | list[dict[str, Any]] | None):
        return order["invoice"]

    @converting
    def converted(charge: Charge, injected):
        return charge.invoice

    receipts = [
        iii.function(f"f{n}")(function).enqueue({"invoice": 7, "amount": 1})
        for n, function in enumerate([typed, converted, lambda p, n=7: n, lambda *args: 7])
    ]
    drain(iii)
    assert [receipt.result() for receipt in receipts] == [7] * 4


def test_a_payload_that_names_a_functions_parameters_is_refused(iii, db):
    @iii.function("f")
    def f(invoice_id, notify=True):
        return invoice_id

    payload = {"invoice_id": 7, "notify": False}
    for refused in (f.enqueue, f.bind, lambda payload: f.enqueue_many([payload])):
        with pytest.raises(InvalidInput, match=r"whole payload as invoice_id.*@iii\.task"):
            refused(payload)
    from_elsewhere, fine = iii.enqueue("f", payload), f.enqueue(7)
    iii.run(burst=True)
    assert "@iii.task" in iii.job(from_elsewhere).last_error
    assert (db.outcomes(from_elsewhere), fine.result()) == (["rejected"], 7)
