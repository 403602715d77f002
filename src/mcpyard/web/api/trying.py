"""Using the hub's tools, resources and prompts as an administrator.

Each request enters the hub as a client's does, so policy, approval and audit all apply.
"""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from mcpyard.app.runtime import Runtime
from mcpyard.core.call import Call, result_of
from mcpyard.core.caller import Caller, Identity
from mcpyard.core.faults import Invalid, NotFound
from mcpyard.era.vocabulary import SESSION_ONLY_METHODS
from mcpyard.version import VERSION
from mcpyard.web.routes import ApiRoute
from mcpyard.web.trial import Happening, OpenQuestions, Trial
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import RawFields, as_raw, field
from mcpyard.wire.methods import LISTS, ListKind

_CLIENT = {"name": "mcpyard-inspector", "version": VERSION}
_CAPABILITIES: dict[str, Any] = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}}
_DECLINED = -1  # The code that the specification shows for a user's refusal.

_Bundle = Annotated[str | None, Meta(description="Come in by this bundle.")]


class BundleChoice(Struct, forbid_unknown_fields=True):
    bundle: _Bundle = None


class Offered(Struct):
    """A definition as a client gets it. `server` is null for the hub's own tools."""

    server: str | None
    definition: RawFields


class Offers(Struct, rename="camel"):
    tools: list[Offered]
    prompts: list[Offered]
    resources: list[Offered]
    resource_templates: list[Offered]


class TrialRequest(Struct, forbid_unknown_fields=True):
    """Any MCP request."""

    method: Annotated[str, Meta(min_length=1, max_length=255)]
    params: dict[str, Any] = {}
    bundle: _Bundle = None


class TrialAnswer(Struct, forbid_unknown_fields=True):
    """The result of the server's request, or null to refuse it."""

    result: dict[str, Any] | None


def trying_routes(hub: Runtime) -> list[ApiRoute]:
    questions: OpenQuestions = {}

    def as_client(identity: Identity, bundle: str | None) -> Caller:
        return Caller(replace(identity, bundle=bundle), _CAPABILITIES, _CLIENT)

    async def offered(kind: ListKind, caller: Caller) -> list[Offered]:
        listed = await result_of(hub.pipeline, Call(kind.method, {}, caller))
        offers = (await hub.dispatcher.endpoint(caller)).view.offers[kind]
        found = []
        for definition in field(listed, kind.key, list[RawFields], []):
            offer = offers.get(field(definition, kind.identifier, str, ""))
            found.append(Offered(offer.key if offer else None, definition))
        return found

    async def list_offers(caller: Identity, query: BundleChoice) -> Offers:
        """All that the caller is offered, each with its server."""
        client = as_client(caller, query.bundle)
        return Offers(*[await offered(kind, client) for kind in LISTS.values()])

    async def try_request(caller: Identity, body: TrialRequest) -> AsyncIterator[Happening]:
        """Make a request, and follow it to its result. Closing the connection cancels it."""
        if body.method in SESSION_ONLY_METHODS:
            raise Invalid("method", f"{body.method} belongs to a session, and this has none.")
        meta = field(body.params, "_meta", dict)
        params: dict[str, Raw] = {k: as_raw(v) for k, v in body.params.items() if k != "_meta"}
        call = Call(body.method, params, as_client(caller, body.bundle), meta, log_level="debug")
        return Trial(hub.pipeline, call, questions).happenings()

    async def answer_question(caller: Identity, question: str, body: TrialAnswer) -> None:
        """Answer a question that a request of yours is waiting on."""
        principal, answer = questions.get(question, (None, None))
        if answer is None or answer.done() or principal != caller.principal:
            raise NotFound("No request of yours is waiting for that answer any more.")
        if body.result is None:
            answer.set_exception(MCPError("The user refused the request.", _DECLINED))
        else:
            answer.set_result(body.result)

    # The hub audits the calls themselves, and an answer may hold what no log should.
    return [
        ApiRoute("GET", "/api/try/offers", list_offers),
        ApiRoute("POST", "/api/try", try_request, is_change=False),
        ApiRoute("POST", "/api/try/answers/{question}", answer_question, is_change=False),
    ]
