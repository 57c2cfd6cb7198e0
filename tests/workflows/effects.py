"""Ways for a step to write, by whether they need the job's own transaction."""

from iii_pgqueue import current_job


def insert(name):
    current_job().connection.execute("insert into rows values (%s)", [name])
    return name


async def insert_async(name):
    connection = await current_job().connection_async()
    await connection.execute("insert into rows values (%s)", [name])
    return name
