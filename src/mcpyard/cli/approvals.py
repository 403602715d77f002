"""`mcpyard approvals`."""

from functools import partial
from textwrap import indent

import click

from mcpyard.cli.desk import report, with_admin_context
from mcpyard.cli.terminal import json_option, local_time, say
from mcpyard.core.caller import OWNER
from mcpyard.core.showing import visible
from mcpyard.store import approvals as store
from mcpyard.store import definitions
from mcpyard.store.approvals import Approval
from mcpyard.store.definitions import DefinitionChange
from mcpyard.wire.methods import SEPARATOR

_MAX_CHANGES = 1000


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def approvals(context: click.Context, as_json: bool) -> None:
    """Decide on calls that wait, and on changed definitions."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"as_json": as_json}}
    else:
        context.invoke(list_, as_json=as_json)


def _described(approval: Approval) -> str:
    name = visible(approval.server + SEPARATOR + approval.name)
    lines = [
        f"{approval.id}  {name}  for {visible(approval.principal)}  {approval.status}",
        *([f"  Project: {approval.project}"] if approval.project else []),
        *([f"  Reason: {approval.reason}"] if approval.reason else []),
        f"  Expires: {local_time(approval.expires_at)}",
        indent(approval.arguments, "  "),
    ]
    return "\n".join(lines)


@approvals.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Show the calls that wait, with their arguments."""
    found = with_admin_context(
        lambda admin: admin.database.read(store.open_approvals), only_reads=True
    )
    report(found, as_json, list(map(_described, found)))
    if not as_json:
        say(
            "Decide with `mcpyard approvals approve ID` or `deny ID`."
            if found
            else "No call waits."
        )


def _decide(approval_id: str, approved: bool, comment: str | None, as_json: bool) -> None:
    decide = partial(store.decide, approval_id=approval_id, by=OWNER.principal, comment=comment)
    approval = with_admin_context(
        lambda admin: admin.database.run(partial(decide, approved=approved))
    )
    report(approval, as_json, [_described(approval)])


@approvals.command()
@click.argument("approval_id", metavar="ID")
@json_option
def approve(approval_id: str, as_json: bool) -> None:
    """Let a call run, once, with exactly its arguments."""
    _decide(approval_id, True, None, as_json)


@approvals.command()
@click.argument("approval_id", metavar="ID")
@click.option("--comment", metavar="TEXT", help="Shown to the caller.")
@json_option
def deny(approval_id: str, comment: str | None, as_json: bool) -> None:
    """Refuse a call."""
    _decide(approval_id, False, comment, as_json)


def _heading(change: DefinitionChange) -> str:
    name = visible(change.server + SEPARATOR + change.tool)
    return f"{change.id}  {name}  {change.kind}  {change.status}  {local_time(change.seen_at)}"


@approvals.command()
@click.option("--all", "everything", is_flag=True, help="Also those that are in force.")
@json_option
def changes(everything: bool, as_json: bool) -> None:
    """Show the changed definitions that are withheld, with their diffs."""
    read = partial(definitions.changes, limit=_MAX_CHANGES, only_withheld=not everything)
    found = with_admin_context(lambda admin: admin.database.read(read), only_reads=True)
    report(found, as_json, [f"{_heading(c)}\n{indent(c.diff, '  ')}" for c in found])
    if not as_json and any(change.status == "withheld" for change in found):
        say("Offer one with `mcpyard approvals accept ID`.")
    elif not (as_json or found):
        say("No definition has changed." if everything else "No definition is withheld.")


@approvals.command()
@click.argument("change_ids", metavar="ID...", nargs=-1, required=True)
@json_option
def accept(change_ids: tuple[str, ...], as_json: bool) -> None:
    """Offer withheld definitions, exactly as they were shown."""
    accepted = with_admin_context(
        lambda admin: admin.database.run(lambda db: [definitions.accept(db, i) for i in change_ids])
    )
    report(accepted, as_json, list(map(_heading, accepted)))
