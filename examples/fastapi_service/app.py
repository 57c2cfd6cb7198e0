"""Orders, paid for in the background. The web server runs the worker on its own event loop."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, PositiveInt
from sqlalchemy import ForeignKey, make_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from iii_pgqueue import current_job, register_worker
from iii_pgqueue.contrib.sqlalchemy import async_session

URL = os.environ["DATABASE_URL"]

engine = create_async_engine(make_url(URL).set(drivername="postgresql+psycopg"))
sessions = async_sessionmaker(engine, expire_on_commit=False)
iii = register_worker(URL)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "shop_order"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]
    cents: Mapped[int]
    status: Mapped[str] = mapped_column(default="new")


class Payment(Base):
    __tablename__ = "shop_payment"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey(Order.id))
    cents: Mapped[int]


@dataclass
class Gateway:
    """Stands in for a payment provider's client. It drops its first call for each charge."""

    seen: set[str]

    async def charge(self, cents: int, idempotency_key: str) -> None:
        if idempotency_key not in self.seen:
            self.seen.add(idempotency_key)
            raise ConnectionError("the gateway hung up")


@iii.lifespan
async def gateway() -> AsyncIterator[Gateway]:
    yield Gateway(set())
    print("Gateway closed")


@iii.task("orders::pay", queue="payment")
async def pay(order_id: int) -> None:
    job, session = current_job(), await async_session()
    order = await session.get_one(Order, order_id)
    order.status = "paid"
    session.add(Payment(order_id=order.id, cents=order.cents))
    await session.flush()
    await send_receipt.enqueue_async(order.customer, order.cents)
    # If this raises, all of the above is rolled back, and the next attempt starts afresh.
    await job.resources.charge(order.cents, idempotency_key=job.id)


@iii.task("emails::receipt", queue="email")
async def send_receipt(customer: str, cents: int) -> None:
    print(f"Receipt sent to {customer} for {cents} cents")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with iii.serve():
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


class NewOrder(BaseModel):
    customer: str
    cents: PositiveInt


@app.post("/orders", status_code=201)
async def place_order(new: NewOrder) -> dict[str, int | str]:
    async with sessions.begin() as session:
        session.add(order := Order(customer=new.customer, cents=new.cents))
        await session.flush()
        receipt = await pay.using(connection=session).enqueue_async(order.id)
        if order.cents > 100_000:
            raise HTTPException(402, "over the limit")  # rolls back the order and its job
    return {"order": order.id, "receipt": receipt}
