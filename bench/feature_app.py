"""The handlers of `features.py` on a plain client, for `iii-pg worker feature_app`."""

import features
from iii_pgqueue import register_worker

iii = register_worker()
handlers = features.register(iii)
