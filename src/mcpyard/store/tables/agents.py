"""The runs of agents. A run's steps are both its transcript and what it resumes from."""

from sqlalchemy import BigInteger, Boolean, Column, Float, Integer, LargeBinary, String, Table

from mcpyard.store.tables.base import metadata

# Times are microseconds since the epoch, from the database's clock, so no two are the same.
agent_runs = Table(
    "agent_runs",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("root", String(32), nullable=False, index=True),  # Its own id, unless delegated.
    Column("agent", String, nullable=False),
    Column("principal", String, nullable=False),
    Column("status", String(16), nullable=False),
    Column("created_at", BigInteger, nullable=False, index=True),
    # These are kept for a root, and stand for its whole tree.
    Column("updated_at", BigInteger, nullable=False),
    Column("queue", String(32)),  # The hubs that may take it. None if it is tied to its caller.
    Column("context", String(128)),  # The A2A conversation.
    Column("runner", String(32)),  # The one process that may write to it.
    Column("seen_at", Float, nullable=False),  # When that last showed life, in seconds.
    Column("is_cancelled", Boolean, nullable=False),
    # Last, since SQLite reads through a large value to reach the columns after it.
    Column("summary", LargeBinary, nullable=False),  # JSON: the run without its steps.
    Column("job", LargeBinary, nullable=False),  # JSON: what it was asked, and by whom.
)

agent_steps = Table(
    "agent_steps",
    metadata,
    Column("run", String(32), primary_key=True),
    Column("id", String(32), primary_key=True),
    Column("root", String(32), nullable=False, index=True),
    Column("position", Integer, nullable=False),
    Column("summary", LargeBinary, nullable=False),  # JSON: the step without its delegate.
    Column("delegate", String(32)),  # The run that the step began.
    Column("memo", LargeBinary),  # JSON: what the loop needs so as not to repeat the step.
)
