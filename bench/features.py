"""Handlers for tasks, workflows, topics and counters, on any client. An id is `WORK::STYLE`."""

import os
import time
from datetime import datetime
from decimal import Decimal

from case import CALLS_IN_A_ROW, STEPS
from iii_pgqueue import current_job

QUEUE = "bench"
UNSERVED = "later"
TOPIC = "news"
SUBSCRIBERS = 2
FAN_OUT = 5


def register_if_wanted(iii):
    """The frameworks' applications also run on earlier releases, which lack these features."""
    return register(iii) if os.environ.get("BENCH_FEATURES") else {}


def register(iii):
    """Register everything, and return the handlers by id."""
    handlers = {}

    def handler(name, kind=iii.function, queue=QUEUE):
        def decorate(function):
            handlers[name] = kind(name, queue=queue)(function)
            return handlers[name]

        return decorate

    @handler("typed::sync", iii.task)
    def typed(n: int, to: str, amount: Decimal, at: datetime) -> None:
        pass

    @handler("typed::async", iii.task)
    async def typed_async(n: int, to: str, amount: Decimal, at: datetime) -> None:
        pass

    @handler("increment::sync")
    def increment(payload):
        iii.state.increment("results", "count")

    @handler("increment::async")
    async def increment_async(payload):
        await iii.state.increment_async("results", "count")

    @handler("publish::sync")
    def publish(payload):
        iii.publish(TOPIC, payload)

    @handler("publish::async")
    async def publish_async(payload):
        await iii.publish_async(TOPIC, payload)

    for n in range(SUBSCRIBERS):
        iii.subscribe(TOPIC, handler(f"subscriber::{n}", queue=UNSERVED)(lambda message: None))

    register_workflows(handler)
    return handlers


def register_workflows(handler):
    @handler("echo::sync")
    def echo(payload):
        return payload

    @handler("echo::async")
    async def echo_async(payload):
        return payload

    @handler("gather::sync")
    def gather(payload):
        numbers = range(payload["children"])
        return current_job().gather("all", map(echo.bind, numbers)) == list(numbers)

    @handler("calls::sync")
    def calls(payload):
        for n in range(CALLS_IN_A_ROW):
            assert current_job().call(f"call {n}", echo.bind(n)) == n
        return time.time() - payload["at"]

    @handler("signal::sync")
    def signal(payload):
        sent = current_job().wait_for("go")["at"]
        return time.time() - sent

    @handler("signal::async")
    async def signal_async(payload):
        sent = (await current_job().wait_for_async("go"))["at"]
        return time.time() - sent

    # The rest carry the payload through each step and child, so that its size counts.

    @handler("steps::sync")
    def steps(payload):
        for n in range(STEPS):
            assert current_job().once(f"step {n}", lambda: payload) == payload

    @handler("steps::async")
    async def steps_async(payload):
        async def step():
            return payload

        for n in range(STEPS):
            assert await current_job().once_async(f"step {n}", step) == payload

    @handler("call::sync")
    def call(payload):
        assert current_job().call("child", echo.bind(payload)) == payload

    @handler("call::async")
    async def call_async(payload):
        assert await current_job().call_async("child", echo_async.bind(payload)) == payload

    @handler("fan_out::sync")
    def fan_out(payload):
        results = current_job().gather("all", [echo.bind(payload)] * FAN_OUT)
        assert results == [payload] * FAN_OUT

    @handler("fan_out::async")
    async def fan_out_async(payload):
        results = await current_job().gather_async("all", [echo_async.bind(payload)] * FAN_OUT)
        assert results == [payload] * FAN_OUT
