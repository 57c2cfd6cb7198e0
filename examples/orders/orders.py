"""An order pipeline: each account's payments in order, then an email for each."""

from iii_pgqueue import Logger, Reject, current_job, register_worker

iii = register_worker()


@iii.function("payments::process", queue="payment")
def process(order):
    job = current_job()
    # A retry gets the stored charge, so the card is charged once.
    charge = job.once("charge", lambda: charge_card(order, idempotency_key=job.id))

    # These commit together with the job's completion, or not at all.
    total = iii.state.get("totals", order["account_id"]) or 0
    iii.state.set("totals", order["account_id"], total + order["cents"])
    send_receipt.enqueue({"order": order["id"], "charge": charge})

    if order.get("flaky") and job.attempt == 1:
        raise ConnectionError("the ledger service timed out")
    return {"charge": charge}


@iii.function("emails::receipt", queue="email")
async def send_receipt(receipt):
    Logger().info("Sent the receipt", {"order": receipt["order"]})


def charge_card(order, idempotency_key):
    """Stands in for a payment gateway."""
    if iii.state.get("expired_cards", order["account_id"]):
        raise Reject("the card has expired")
    return f"ch_{idempotency_key[-8:]}"
