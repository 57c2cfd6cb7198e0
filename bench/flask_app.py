"""The Flask application that `wide.py` enqueues and drains through."""

import os

from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from iii_pgqueue import register_worker
from iii_pgqueue.contrib.flask import init_app

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["III_DATABASE_URL"].replace(
    "postgresql:", "postgresql+psycopg:", 1
)
db = SQLAlchemy(app)
iii = register_worker()
init_app(iii, app, db)


@iii.function("noop::sync")
def noop(payload):
    pass
