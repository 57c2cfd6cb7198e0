"""Create the tables, types and indexes."""

from pathlib import Path

from alembic.operations import Operations
from sqlalchemy import text

revision = "0001"
down_revision = None


def upgrade(op: Operations) -> None:
    statements = Path(__file__).with_suffix(".sql").read_text(encoding="utf-8")
    op.execute(text(statements.replace(":", r"\:")))  # or `:name` would be a parameter
