"""No worker imports this by itself."""

from django.tasks import task


@task
def shout(text):
    return text.upper()


@task
async def whisper(text):
    return text.lower()
