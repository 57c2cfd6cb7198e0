import json

from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from shop.jobs import take_payment
from shop.models import Order

CREDIT_LIMIT = 100_000


@require_POST
@transaction.atomic
def place_order(request):
    form = json.loads(request.body)
    order = Order.objects.create(customer=form["customer"], cents=form["cents"])
    receipt = take_payment.enqueue({"order": order.pk, "customer": order.customer})
    if order.cents > CREDIT_LIMIT:
        transaction.set_rollback(True)  # the job goes with the order
        return JsonResponse({"error": "over the credit limit"}, status=402)
    return JsonResponse({"order": order.pk, "receipt": receipt}, status=201)


urlpatterns = [path("orders", place_order)]
