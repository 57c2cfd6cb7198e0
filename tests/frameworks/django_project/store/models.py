from django.db import models


class Item(models.Model):
    name = models.TextField(unique=True)
    details = models.JSONField(null=True)
    parent = models.ForeignKey("self", models.CASCADE, null=True)
    made_at = models.DateTimeField(auto_now_add=True)
