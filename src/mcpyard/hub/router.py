"""Taking each call to the server that it is for, and its outcome back."""

from functools import partial

from msgspec.structs import replace

from mcpyard.core.call import Call, Handler, Outcome, Result, tool_error
from mcpyard.core.tasks import is_task
from mcpyard.core.workers import in_process
from mcpyard.era.vocabulary import SESSION_ONLY_METHODS
from mcpyard.hub.catalogue import Offer
from mcpyard.hub.fitting.arguments import UnfitArguments, is_heavy
from mcpyard.hub.guards.continuation import continuation_of
from mcpyard.hub.guards.guards import Guards
from mcpyard.hub.guards.refusal import Refusal, denial
from mcpyard.hub.links import relink_contents
from mcpyard.hub.tasks import Tasks
from mcpyard.hub.upstream import Upstream
from mcpyard.hub.watching import listen
from mcpyard.hub.workspace import Window
from mcpyard.wire import errors, methods
from mcpyard.wire.errors import MCPError, ResourceNotFound
from mcpyard.wire.fields import Fields, field, required
from mcpyard.wire.headers import check_param_headers
from mcpyard.wire.methods import PROMPTS, SEPARATOR, TOOLS, ListKind

_JUDGED_KEYS = frozenset({"name", "arguments", "uri", "ref", "type"})


class Router:
    def __init__(self, window: Window, guards: Guards) -> None:
        self._window = window
        self._workspace = window.workspace
        self._guards = guards
        self._tasks = Tasks(window, guards)
        self._routes: dict[str, Handler] = {
            methods.DISCOVER: self._discover,
            methods.LISTEN: partial(listen, window),
            methods.CALL_TOOL: partial(self._call_named, TOOLS),
            methods.GET_PROMPT: partial(self._call_named, PROMPTS),
            methods.READ_RESOURCE: self._read,
            methods.COMPLETE: self._complete,
            **dict.fromkeys(methods.LISTS, self._list),
            **dict.fromkeys(methods.TASK_METHODS, self._tasks.manage),
        }

    def route(self, method: str) -> Handler:
        return self._routes.get(method, self._pass_on)

    async def _discover(self, call: Call) -> Result:
        await self._window.settle()
        return self._window.view.discovery

    async def _list(self, call: Call) -> Result:
        """One page, because many clients read no further."""
        kind = methods.LISTS[call.method]
        if field(call.params, "cursor", str):
            raise errors.unknown_cursor()
        await self._window.settle(kind)
        return {kind.key: self._window.view.pages[kind]}

    async def _find(self, kind: ListKind, name: str, call: Call) -> Offer:
        """A name that is not listed may belong to a server that has yet to tell us of it."""
        window, workspace = self._window, self._workspace
        if offer := window.view.offers[kind].get(name):
            return offer
        if name in window.view.rulings[kind]:
            self._refuse_if_barred(kind, name)
        if owner := window.view.prefix_owner(name):
            workspace.upstreams[owner].refresh_if_stale(kind)
            await workspace.upstreams[owner].ready(call.caller)
        else:
            await window.settle(kind)
            prefixes = window.view.prefixes
            for key in [key for key, prefix in prefixes.items() if not prefix]:
                upstream = workspace.upstreams.get(key)
                if upstream and name not in window.view.offers[kind]:
                    if len(prefixes) == 1:
                        await upstream.ready(call.caller)
                    elif upstream.unsettled:
                        await upstream.settled()
        await workspace.reviewed()
        offers = window.view.offers[kind]
        if name not in offers:
            self._refuse_if_barred(kind, name)
            failing = workspace.upstreams.get(owner or "")
            if failing and kind in failing.list_errors:
                raise MCPError(f"{failing.key}: {failing.list_errors[kind]}")
            raise errors.unknown_name(kind.key.removesuffix("s"), name, offers)
        return offers[name]

    def _refuse_if_barred(self, kind: ListKind, name: str) -> None:
        view = self._window.view
        if (ruling := view.rulings[kind].get(name)) and (rule := ruling.decide({})):
            raise denial(name, *rule)
        if change := view.withheld(kind, name):
            raise Refusal(
                f"{name} is withheld, because its server is pinned and its definition is new. The "
                f"hub's administrator can see it with `mcpyard approvals changes` ({change})."
            )

    async def _call_named(self, kind: ListKind, call: Call) -> Outcome:
        name = required(call.params, "name", str)
        try:
            return await self._call(kind, name, call)
        except UnfitArguments as faults:
            refusal = Refusal(f"Invalid arguments for {name}. {faults}")
        except Refusal as error:
            refusal = error
            if call.exchange and (offer := self._window.view.meant_by(kind, name)):
                call.exchange.server, call.exchange.target = offer.key, offer.name
        if kind is not TOOLS:
            raise refusal
        return tool_error(refusal.message)

    async def _call(self, kind: ListKind, name: str, call: Call) -> Outcome:
        window, workspace, exchange = self._window, self._workspace, call.exchange
        assert exchange
        if len(call.params) > 2 or "arguments" not in call.params:
            _check_spelling(call.params)
        self._guards.charge(workspace, call)
        offer = window.view.offers[kind].get(name) or await self._find(kind, name, call)
        upstream = workspace.upstreams[offer.key]
        exchange.server, exchange.target = offer.key, offer.name
        if upstream.entry.pin and call.state is None:
            await upstream.ready(call.caller)  # A stored catalogue says nothing of what starts now.
            await workspace.reviewed()
            offer = await self._find(kind, name, call)
            upstream = workspace.upstreams[offer.key]
        if offer.mirrored and call.param_headers is not None:
            check_param_headers(offer.mirrored, call.param("arguments"), call.param_headers)
        inner = call.with_params(name=offer.name)
        if offer.check:
            given, check = call.params.get("arguments"), offer.check.checked
            checked, is_mended = await in_process(check, given) if is_heavy(given) else check(given)
            inner.params["arguments"] = checked
            if is_mended:
                exchange.notes += ("The arguments were mended to fit the tool's schema.",)
        ruling = window.view.rulings[kind].get(name)
        outcome = await self._guards.forward(workspace, upstream, ruling, call, inner)
        if isinstance(outcome, dict):
            if is_task(outcome):
                self._tasks.publish(upstream, outcome)
            else:
                window.view.relink(upstream.key, outcome)
        return outcome

    async def _read(self, call: Call) -> Outcome:
        uri, workspace = required(call.params, "uri", str), self._workspace
        _check_spelling(call.params)
        self._guards.charge(workspace, call)
        places = await self._window.locate(uri)
        # Of several candidates, only the one that asked may get the answer.
        if before := continuation_of(call, self._guards.sealer):
            places = [place for place in places if place[0].key == before.server]
        failures: list[MCPError] = []
        view = self._window.view
        for upstream, own_uri in places:
            if call.exchange:
                call.exchange.target = own_uri
            ruling, inner = (
                view.resource_ruling(upstream.key, own_uri),
                call.with_params(uri=own_uri),
            )
            try:
                outcome = await self._guards.forward(workspace, upstream, ruling, call, inner)
            except MCPError as error:
                failures.append(error)
                continue
            if own_uri != uri and isinstance(outcome, dict):
                relink_contents(outcome, partial(view.routes.qualified, key=upstream.key))
            if isinstance(outcome, dict) and "cacheScope" in outcome:
                outcome["cacheScope"] = "private"  # Not every caller of the hub may see it.
            return outcome
        for failure in failures:
            if (
                not isinstance(failure, ResourceNotFound)
                and failure.code != errors.METHOD_NOT_FOUND
            ):
                raise failure
        as_it_is = len(failures) == 1 and places[0][1] == uri
        raise (
            failures[0]
            if as_it_is and isinstance(failures[0], ResourceNotFound)
            else ResourceNotFound(uri)
        )

    async def _complete(self, call: Call) -> Outcome:
        reference = required(call.params, "ref", dict)
        _check_spelling(call.params)
        _check_spelling(reference)
        if reference.get("type") == "ref/prompt":
            offer = await self._find(PROMPTS, required(reference, "name", str), call)
            upstream, own = self._workspace.upstreams[offer.key], {"name": offer.name}
        else:
            uri = required(reference, "uri", str)
            upstream, own = await self._find_template(uri)
        inner = call.with_params(ref=_naming_only(reference, own))
        try:
            return await self._guards.forward(self._workspace, upstream, None, call, inner)
        except MCPError as error:
            if error.code != errors.METHOD_NOT_FOUND:
                raise
        return {"completion": {"values": []}}  # The hub declares completion for all its servers.

    async def _find_template(self, uri: str) -> tuple[Upstream, dict[str, str]]:
        if uri not in self._window.view.offers[methods.TEMPLATES]:
            await self._window.settle(methods.TEMPLATES)
        offers = self._window.view.offers
        offer = offers[methods.TEMPLATES].get(uri) or offers[methods.RESOURCES].get(uri)
        if offer is None:
            raise errors.unknown_name("resource template", uri, offers[methods.TEMPLATES])
        return self._workspace.upstreams[offer.key], {"uri": offer.name}

    async def _pass_on(self, call: Call) -> Outcome:
        """An unknown method goes by its prefix, or to the one server that it can be for."""
        view = self._window.view
        method, keys = call.method, list(view.prefixes)
        if owner := view.prefix_owner(method):
            method, keys = method.removeprefix(view.prefixes[owner] + SEPARATOR), [owner]
        elif len(keys) > 1:
            keys = [key for key in keys if not view.prefixes[key]]
        # A prefix must not be a way round the checks on the methods that we do know.
        known = method in self._routes or method in SESSION_ONLY_METHODS
        # Nor can a bundle or a rule vouch for any other.
        if len(keys) != 1 or known or view.is_limited(keys[0]):
            raise errors.unknown_method(call.method)
        workspace, inner = self._workspace, replace(call, method=method)
        self._guards.charge(workspace, call)
        return await self._guards.forward(
            workspace, workspace.upstreams[keys[0]], None, call, inner
        )


def _check_spelling(params: Fields) -> None:
    """Some servers read a key in any case, and would take one that no guard has looked at."""
    for key in params:
        if key not in _JUDGED_KEYS and key.casefold() in _JUDGED_KEYS:
            raise MCPError(f"`{key}` must be spelled `{key.casefold()}`.", errors.INVALID_PARAMS)


def _naming_only(reference: Fields, own: Fields) -> Fields:
    return {key: value for key, value in reference.items() if key not in ("name", "uri")} | own
