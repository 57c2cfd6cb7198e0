"""`@iii.lifespan` and `iii.serve`, and the one loop that async handlers share."""

import asyncio
import functools
import threading
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from decimal import Decimal

import pytest

from iii_pgqueue import IIIError, InvalidInput, UnknownQueue, current_job
from support import eventually


def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        return function(*arguments, **options)

    return wrapper


def work(iii, how, until):
    if how == "run":
        iii.run(burst=True)
    elif how == "start":
        iii.start()
        eventually(until)
        iii.shutdown()
    else:

        async def main():
            async with iii.serve():
                await asyncio.to_thread(eventually, until)

        asyncio.run(main())


@pytest.fixture(params=["run", "start", "serve"])
def how(request):
    return request.param


def test_an_async_lifespan_shares_one_loop_with_every_kind_of_async_handler(iii, db, how):
    events, loops = [], []

    @iii.lifespan
    async def resources():
        task = asyncio.current_task()
        loops.append(asyncio.get_running_loop())
        events.append("opened")
        yield "client"
        iii.shutdown()  # which must not wait for this very code
        await asyncio.sleep(0)
        events.append(("closed", asyncio.current_task() is task))

    async def handler(_):
        loops.append(asyncio.get_running_loop())
        events.append(current_job().resources)

    iii.register_function("async", handler)
    iii.register_function("decorated", decorated(handler))
    iii.register_function("lambda", lambda payload: handler(payload))
    iii.register_function("plain", lambda _: events.append(current_job().resources))
    for name in ("async", "decorated", "decorated", "lambda", "plain"):
        iii.enqueue(name, None)
    work(iii, how, lambda: len(events) == 6)

    assert events == ["opened", *["client"] * 5, ("closed", True)]
    assert len(loops) == 5 and len(set(loops)) == 1
    assert db.count("iii.job_status where status = 'completed'") == 5


def test_a_plain_lifespan_ends_in_the_thread_where_it_began(iii, db, how):
    threads = []

    @iii.lifespan
    @contextmanager
    def resources():
        threads.append(threading.get_ident())
        yield {"n": 7}
        threads.append(threading.get_ident())

    receipt = iii.register_function("f", lambda _: current_job().resources["n"]).enqueue(None)
    work(iii, how, lambda: db.status(receipt) == "completed")
    assert iii.wait(receipt) == 7
    assert threads == [threads[0]] * 2


def test_a_lifespan_that_fails_to_open_fails_the_start_and_runs_nothing(iii, db, how):
    @iii.lifespan
    async def resources():
        raise ConnectionError("no model server")
        yield

    receipt = iii.register_function("f", lambda _: None).enqueue(None)
    with pytest.raises(ConnectionError, match="no model server"):
        work(iii, how, lambda: True)
    assert (db.outcomes(receipt), db.count("iii.workers")) == ([], 0)


def test_a_lifespan_is_closed_when_the_worker_cant_start(iii):
    events = []

    @iii.lifespan
    @asynccontextmanager
    async def resources():
        yield
        events.append("closed")

    with pytest.raises(UnknownQueue):
        iii.run(["missing"])
    assert events == ["closed"]


def test_a_lifespan_that_ends_by_itself_stops_the_worker_and_spends_no_attempt(iii, db):
    running = asyncio.Event()

    async def background():
        await running.wait()
        raise ConnectionError("the consumer broke")

    @iii.lifespan
    async def resources():
        async with asyncio.TaskGroup() as group:
            group.create_task(background())
            yield

    @iii.function("f")
    async def handler(_):
        running.set()
        await asyncio.Event().wait()

    receipt = handler.enqueue(None)
    with pytest.raises(ExceptionGroup) as raised:
        iii.run()
    assert raised.group_contains(ConnectionError)
    assert db.outcomes(receipt) == []


def test_mistaken_lifespans_are_refused(iii):
    def takes_the_app(app):
        yield

    for wrong in (lambda: None, takes_the_app, None):
        with pytest.raises(InvalidInput, match="takes no arguments and yields once"):
            iii.lifespan(wrong)

    @iii.lifespan
    def twice():
        yield
        yield

    def second():
        yield

    with pytest.raises(InvalidInput, match=r"already has a lifespan.*twice"):
        iii.lifespan(second)
    with pytest.raises(InvalidInput, match="must yield exactly once"):
        iii.run(burst=True)


def test_a_lifespan_cant_be_added_to_a_running_worker(iii):
    def late():
        yield

    iii.start()
    with pytest.raises(IIIError, match="before the worker starts"):
        iii.lifespan(late)


def test_serve_runs_handlers_on_the_callers_loop_and_leaves_that_loop_as_it_was(iii, db):
    async def main():
        loop, running, go = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        bystander = asyncio.create_task(asyncio.Event().wait())

        @iii.lifespan
        async def resources():
            yield "client"

        @iii.function("f")
        async def handler(_):
            running.set()
            await go.wait()
            return asyncio.get_running_loop() is loop

        receipt = await handler.enqueue_async(None)
        async with iii.serve() as shared:
            assert shared == "client"
            await running.wait()
            with pytest.raises(IIIError, match="already running"):
                async with iii.serve():
                    pass
            loop.call_later(0.05, go.set)  # so that the job is still running as the block ends
        assert db.status(receipt) == "completed"
        assert await iii.wait_async(receipt) is True
        assert not bystander.done()
        assert loop.get_task_factory() is None

    asyncio.run(main())


@pytest.mark.parametrize("ending", ["grace", "cancel", "shutdown"])
def test_serve_hands_back_a_job_that_wont_end(iii, db, ending):
    events = []

    @iii.lifespan
    async def resources():
        yield
        events.append("closed")

    async def main():
        running, leaving = asyncio.Event(), asyncio.Event()

        @iii.function("f")
        async def handler(_):
            running.set()
            try:
                await asyncio.Event().wait()
            finally:
                events.append("interrupted")

        async def application():
            async with iii.serve(grace=0 if ending == "grace" else 600):
                await running.wait()
                if ending == "shutdown":
                    iii.shutdown(grace=0)
                leaving.set()

        receipt = await handler.enqueue_async(None)
        task = asyncio.create_task(application())
        await leaving.wait()
        if ending == "cancel":
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() if ending == "cancel" else task.exception() is None
        return receipt

    receipt = asyncio.run(main())
    assert events == ["interrupted", "closed"]
    assert (db.outcomes(receipt), db.count("iii.workers")) == ([], 0)
    assert db.status(receipt) != "running"


def test_a_decorated_async_handler_is_interrupted_at_its_timeout(iii, db):
    db.declare(default={"max_retries": 1})

    @iii.function("f", timeout=0.1)
    @decorated
    async def handler(_):
        await asyncio.Event().wait()

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["timed_out"]


def test_a_decorated_task_runs_inside_async_hooks_and_can_wait(iii):
    tenant, seen = ContextVar("tenant"), []

    @iii.around_job
    async def set_tenant(job):
        tenant.set("acme")
        await iii.state.set_async("hook", "wrote", True)
        yield
        seen.append("left")

    @iii.task("decorated")
    @decorated
    async def task(amount: Decimal) -> tuple[str, Decimal]:
        await current_job().sleep_async("pause", 0.2)
        return tenant.get(), amount

    receipt = task.enqueue(Decimal("1.5"))
    iii.start()
    assert receipt.result(30) == ("acme", Decimal("1.5"))
    assert seen == ["left", "left"]


def test_a_decorator_that_runs_its_own_loop_still_can(iii):
    async def handler(_):
        return 7

    run_it = functools.wraps(handler)(lambda payload: asyncio.run(handler(payload)))
    receipt = iii.register_function("f", run_it).enqueue(None)
    iii.run(burst=True)
    assert iii.wait(receipt) == 7


@pytest.mark.parametrize("kind", ["async", "decorated", "plain"])
def test_a_thread_that_cant_be_started_is_tried_again(iii, db, monkeypatch, caplog, kind):
    start, refusals = threading.Thread.start, ["iii-handler" if kind == "plain" else "iii-async"]

    def start_or_refuse(thread):
        if thread.name in refusals:
            refusals.clear()
            raise RuntimeError("can't start new thread")
        start(thread)

    async def handler(_):
        return 7

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    function = {"async": handler, "decorated": decorated(handler), "plain": lambda _: 7}[kind]
    receipt = iii.register_function("f", function).enqueue(None)
    iii.run(burst=True)
    assert (iii.wait(receipt), db.outcomes(receipt), refusals) == (7, ["completed"], [])
    assert "jobs wait for a thread: can't start new thread" in caplog.text
