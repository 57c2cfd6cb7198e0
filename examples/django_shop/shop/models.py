from django.db import models


class Order(models.Model):
    customer = models.TextField()
    cents = models.IntegerField()
    status = models.TextField(default="placed")


class Payment(models.Model):
    order = models.ForeignKey(Order, models.PROTECT)
    cents = models.IntegerField()
