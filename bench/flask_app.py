"""Our handlers in the Flask application."""

import features
from flask_shop import Order, app, db
from iii_pgqueue import register_worker
from iii_pgqueue.contrib.flask import init_app

iii = register_worker()
init_app(iii, app, db)
handlers = features.register_if_wanted(iii)


@iii.function("noop::sync")
def noop(payload):
    pass


@iii.function("flask_orm::sync")
def insert_order(payload):
    db.session.add(Order(number=payload["n"], email=payload["to"]))
