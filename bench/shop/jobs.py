import features
from iii_pgqueue.contrib.django import iii
from shop.models import Order

handlers = features.register_if_wanted(iii)


@iii.function("noop::sync")
def noop(payload):
    pass


@iii.function("orm::sync")
def insert_order(payload):
    Order.objects.create(number=payload["n"], email=payload["to"])
