"""The tables of release 0.2. Each SQL file in `0002/` changes them for one purpose."""

from pathlib import Path

from alembic.operations import Operations
from sqlalchemy import text

revision = "0002"
down_revision = "0001"


def upgrade(op: Operations) -> None:
    for part in sorted((Path(__file__).parent / revision).glob("*.sql")):
        statements = part.read_text(encoding="utf-8")
        op.execute(text(statements.replace(":", r"\:")))  # or `:name` would be a parameter
