from importlib import import_module

from django.apps import AppConfig


class StoreConfig(AppConfig):
    name = "store"

    def ready(self):
        import_module("store.workflows")
