"""Taking each call to the server that it is for, and its outcome back."""

from functools import partial
from time import perf_counter

from msgspec.structs import replace

from mcpyard.core.call import Call, Handler, InputRequired, Outcome, Result, tool_error
from mcpyard.core.sealing import Sealer
from mcpyard.core.tasks import is_task
from mcpyard.era.vocabulary import SESSION_ONLY_METHODS
from mcpyard.hub.catalogue import Offer
from mcpyard.hub.fitting.arguments import UnfitArguments
from mcpyard.hub.links import relink, relink_contents
from mcpyard.hub.recording import Recorder
from mcpyard.hub.upstream import Upstream
from mcpyard.hub.watching import listen
from mcpyard.hub.workspace import Window
from mcpyard.wire import errors, methods
from mcpyard.wire.errors import MCPError, ResourceNotFound
from mcpyard.wire.fields import RawFields, field, required
from mcpyard.wire.headers import check_param_headers
from mcpyard.wire.methods import PROMPTS, SEPARATOR, TOOLS, ListKind

_LONGEST_TASK_SECONDS = 24 * 3600.0


class Router:
    def __init__(self, window: Window, sealer: Sealer, recorder: Recorder) -> None:
        self._recorder = recorder
        self._window = window
        self._workspace = window.workspace
        self._sealer = sealer
        self._routes: dict[str, Handler] = {
            methods.DISCOVER: self._discover,
            methods.LISTEN: partial(listen, window),
            methods.CALL_TOOL: partial(self._call_named, TOOLS),
            methods.GET_PROMPT: partial(self._call_named, PROMPTS),
            methods.READ_RESOURCE: self._read,
            methods.COMPLETE: self._complete,
            **dict.fromkeys(methods.LISTS, self._list),
            **dict.fromkeys(methods.TASK_METHODS, self._manage_task),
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

    async def _find(self, kind: ListKind, name: str) -> Offer:
        """A name that is not listed may belong to a server that has yet to tell us of it."""
        window, workspace = self._window, self._workspace
        if offer := window.view.offers[kind].get(name):
            return offer
        if owner := window.view.prefix_owner(name):
            workspace.upstreams[owner].refresh_if_stale(kind)
            await workspace.upstreams[owner].ready()
        else:
            await window.settle(kind)
            prefixes = window.view.prefixes
            for key in [key for key, prefix in prefixes.items() if not prefix]:
                upstream = workspace.upstreams.get(key)
                if upstream and name not in window.view.offers[kind]:
                    if len(prefixes) == 1:
                        await upstream.ready()
                    elif upstream.unsettled:
                        await upstream.settled()
        offers = window.view.offers[kind]
        if name not in offers:
            failing = workspace.upstreams.get(owner or "")
            if failing and kind in failing.list_errors:
                raise MCPError(f"{failing.key}: {failing.list_errors[kind]}")
            raise errors.unknown_name(kind.key.removesuffix("s"), name, offers)
        return offers[name]

    async def _call_named(self, kind: ListKind, call: Call) -> Outcome:
        name = required(call.params, "name", str)
        offer = self._window.view.offers[kind].get(name) or await self._find(kind, name)
        if offer.mirrored and call.param_headers is not None:
            check_param_headers(offer.mirrored, call.param("arguments"), call.param_headers)
        upstream = self._workspace.upstreams[offer.key]
        inner = call.with_params(name=offer.name)
        if call.exchange:
            call.exchange.server, call.exchange.target = offer.key, offer.name
        if offer.check:
            try:
                inner.params["arguments"] = offer.check.apply(call.params.get("arguments"))
            except UnfitArguments as faults:
                return tool_error(f"Invalid arguments for {name}. {faults}")
        outcome = await self._forward(upstream, call, inner)
        if isinstance(outcome, dict):
            if is_task(outcome):
                self._publish_task(upstream, outcome)
            else:
                self._relink(upstream, outcome)
        return outcome

    def _relink(self, upstream: Upstream, result: Result) -> None:
        routes = self._window.view.routes
        if upstream.key in routes.readers:  # Links from any other server lead outside MCP.
            relink(result, lambda uri: routes.link(uri, upstream.key))

    async def _forward(self, upstream: Upstream, call: Call, inner: Call) -> Outcome:
        """A server sees all our callers as one, so it is we who bind its state to the caller."""
        if call.state is not None:
            inner.state = self._sealer.open(call).decode().partition("\n")[2]
        exchange = call.exchange
        assert exchange
        exchange.server, exchange.forwarded = upstream.key, inner
        try:
            for check in self._recorder.before_forwarding:
                await check(exchange)
        except BaseException:
            exchange.forwarded = None
            raise
        exchange.forwarded_after = perf_counter() - exchange.tick
        try:
            outcome = await upstream(inner)
        finally:
            exchange.answered_after = perf_counter() - exchange.tick
        if isinstance(outcome, InputRequired) and outcome.state is not None:
            content = f"{self._window.view.markers.get(upstream.key)}\n{outcome.state}"
            outcome.state = self._sealer.seal(
                content.encode(), call, upstream.entry.question_timeout
            )
        return outcome

    async def _read(self, call: Call) -> Outcome:
        uri = required(call.params, "uri", str)
        places = await self._window.locate(uri)
        if call.state is not None:  # Of several candidates, only the one that asked may get this.
            asker = self._sealer.open(call).decode().partition("\n")[0]
            places = [p for p in places if self._window.view.markers.get(p[0].key) == asker]
        failures: list[MCPError] = []
        routes = self._window.view.routes
        for upstream, own_uri in places:
            if call.exchange:
                call.exchange.target = own_uri
            try:
                outcome = await self._forward(upstream, call, call.with_params(uri=own_uri))
            except MCPError as error:
                failures.append(error)
                continue
            if own_uri != uri and isinstance(outcome, dict):
                relink_contents(outcome, partial(routes.qualified, key=upstream.key))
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
        if reference.get("type") == "ref/prompt":
            offer = await self._find(PROMPTS, required(reference, "name", str))
            upstream, own = self._workspace.upstreams[offer.key], {"name": offer.name}
        else:
            uri = required(reference, "uri", str)
            upstream, own = await self._find_template(uri)
        try:
            return await upstream(call.with_params(ref=reference | own))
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

    def _publish_task(self, upstream: Upstream, task: Result) -> None:
        """The id names the server, whose process must live as long as the task does."""
        marker = self._window.view.markers.get(upstream.key, "")
        task["taskId"] = marker + required(task, "taskId", str)
        if field(task, "status", str) in ("working", "input_required"):
            lifetime = field(task, "ttlMs", float, _LONGEST_TASK_SECONDS * 1000) / 1000
            upstream.keep_for(min(lifetime, _LONGEST_TASK_SECONDS))

    async def _manage_task(self, call: Call) -> Outcome:
        if not call.caller.has_extension(methods.TASKS_EXTENSION):
            raise errors.needs_tasks()
        task_id = required(call.params, "taskId", str)
        for key, marker in self._window.view.markers.items():
            if task_id.startswith(marker):
                upstream = self._workspace.upstreams[key]
                outcome = await upstream(call.with_params(taskId=task_id.removeprefix(marker)))
                if isinstance(outcome, dict) and "taskId" in outcome:
                    self._publish_task(upstream, outcome)
                    if result := field(outcome, "result", RawFields):
                        self._relink(upstream, result)
                        outcome["result"] = result
                return outcome
        raise errors.unknown_task()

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
        if len(keys) != 1 or known or view.selection:  # Nor can a bundle vouch for any other.
            raise errors.unknown_method(call.method)
        inner = replace(call, method=method)
        return await self._forward(self._workspace.upstreams[keys[0]], call, inner)
