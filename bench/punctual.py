"""How long after its time a delayed job, a retry and a tick start on an idle worker."""

from iii_pgqueue import current_job, register_worker

iii = register_worker()
iii.schedule("beat", "* * * * * *", "tick")
iii.register_function("tick", str)
iii.register_function("delayed", str)
iii.register_function("retry", lambda _: 1 / (current_job().attempt - 1))
