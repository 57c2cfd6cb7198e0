from iii_pgqueue import Logger
from iii_pgqueue.contrib.django import iii
from shop.models import Order, Payment


@iii.function("payments::take", queue="payment")
def take_payment(payload):
    """The payment, the order's status and the email job are one commit with this job's end."""
    order = Order.objects.select_for_update().get(pk=payload["order"])
    Payment.objects.create(order=order, cents=order.cents)
    order.status = "paid"
    order.save()
    send_receipt.enqueue({"to": order.customer, "cents": order.cents})


@iii.function("emails::receipt", queue="email")
def send_receipt(payload):
    Logger().info("Receipt sent", payload)
