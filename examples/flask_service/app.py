import os

from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import ForeignKey, make_url
from sqlalchemy.orm import Mapped, mapped_column

from iii_pgqueue import Logger, register_worker
from iii_pgqueue.contrib.flask import init_app

CREDIT_LIMIT = 100_000

db = SQLAlchemy()
iii = register_worker()


class Order(db.Model):
    __tablename__ = "shop_order"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]
    cents: Mapped[int]
    status: Mapped[str] = mapped_column(default="placed")


class Payment(db.Model):
    __tablename__ = "shop_payment"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey(Order.id))
    cents: Mapped[int]


@iii.function("payments::take", queue="payment")
def take_payment(payload):
    """The payment, the order's status and the email job are one commit with this job's end."""
    order = db.session.get_one(Order, payload["order"], with_for_update=True)
    db.session.add(Payment(order_id=order.id, cents=order.cents))
    order.status = "paid"
    send_receipt.enqueue({"to": order.customer, "cents": order.cents})


@iii.function("emails::receipt", queue="email")
def send_receipt(payload):
    Logger().info("Receipt sent", payload)


def place_order():
    order = Order(customer=request.json["customer"], cents=request.json["cents"])
    db.session.add(order)
    db.session.flush()
    receipt = take_payment.enqueue({"order": order.id, "customer": order.customer})
    if order.cents > CREDIT_LIMIT:
        db.session.rollback()  # the job goes with the order
        return {"error": "over the credit limit"}, 402
    db.session.commit()
    return {"order": order.id, "receipt": receipt}, 201


def create_app():
    app = Flask(__name__)
    url = make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg")
    app.config["SQLALCHEMY_DATABASE_URI"] = url
    db.init_app(app)
    init_app(iii, app, db)
    app.post("/orders")(place_order)
    app.cli.command("create-tables")(db.create_all)
    return app
