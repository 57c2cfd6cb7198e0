"""The web dashboard: one app, served alone or mounted by `.django` and `.flask`."""

from iii_pgqueue.dashboard.app import Dashboard
from iii_pgqueue.dashboard.standalone import Standalone

__all__ = ["Dashboard", "Standalone"]
