"""The Flask application that we and Procrastinate both run."""

import os

from flask import Flask
from flask_sqlalchemy import SQLAlchemy

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["III_DATABASE_URL"].replace(
    "postgresql:", "postgresql+psycopg:", 1
)
# A connection for each slot, or the benchmark would time connecting.
app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"pool_size": 10}
db = SQLAlchemy(app)


class Order(db.Model):
    __tablename__ = "orders"
    id = db.Column(db.BigInteger, primary_key=True)
    number = db.Column(db.Integer)
    email = db.Column(db.Text)


def create_tables():
    with app.app_context():
        db.create_all()
