"""Applying a client's profile on the way to and from the router."""

from fnmatch import fnmatchcase
from functools import partial

from msgspec import Raw

from mcpyard.config.model import ClientProfile
from mcpyard.core.call import Call, Handler, Outcome, result_of, tool_error
from mcpyard.core.tasks import is_task
from mcpyard.hub.fitting import helpers
from mcpyard.hub.fitting.arguments import UnfitArguments
from mcpyard.hub.fitting.handles import WAIT_FOR_RESULT, Handles
from mcpyard.hub.fitting.previews import READ_RESULT, SCHEME, Previews
from mcpyard.hub.fitting.schemas import rewrite
from mcpyard.hub.router import Router
from mcpyard.hub.workspace import Workspace
from mcpyard.wire import methods
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, RawFields, encode, field, plain, required

_CACHED_LISTS = 16


class Fitter:
    def __init__(self, workspace: Workspace, router: Router, stamp: str) -> None:
        self._workspace = workspace
        self._router = router
        self._previews = Previews(stamp)
        self._handles = Handles(self._forward, stamp)
        self._lists: dict[bytes, tuple[Raw, Raw]] = {}  # By profile: the original, and the fitted.

    async def __call__(self, call: Call) -> Outcome:
        return await self.route(call)(call)

    def route(self, call: Call) -> Handler:
        profiles = self._workspace.config.settings.clients
        if profiles and call.method in (
            methods.TOOLS.method,
            methods.CALL_TOOL,
            methods.READ_RESOURCE,
        ):
            name = str((call.caller.info or {}).get("name", ""))[:200].lower()
            for pattern, profile in profiles.items():
                if fnmatchcase(name, pattern.lower()):
                    return partial(self._fitted, profile)
        return self._router.route(call.method)

    async def close(self) -> None:
        await self._handles.close()

    async def _forward(self, call: Call) -> Outcome:
        if call.method == methods.READ_RESOURCE:
            uri = required(call.params, "uri", str)
            if uri.startswith(SCHEME):
                return self._previews.read(uri)
        return await self._router.route(call.method)(call)

    async def _fitted(self, profile: ClientProfile, call: Call) -> Outcome:
        if call.method == methods.CALL_TOOL:
            return await self._call_tool(profile, call)
        if call.method == methods.READ_RESOURCE:
            return await self._forward(call)
        original = (await result_of(self._forward, call))[methods.TOOLS.key]
        key = encode(profile)
        if key not in self._lists or self._lists[key][0] is not original:
            if len(self._lists) >= _CACHED_LISTS:
                self._lists.clear()
            self._lists[key] = original, _fitted_list(profile, original)
        return {methods.TOOLS.key: self._lists[key][1]}

    async def _call_tool(self, profile: ClientProfile, call: Call) -> Outcome:
        name = required(call.params, "name", str)
        if name in helpers.CHECKS and name in helpers.helpers_for(profile):
            try:
                arguments = plain(helpers.CHECKS[name].apply(call.params.get("arguments")))
                if name == READ_RESULT:
                    limit, offset = profile.preview_bytes or 0, int(arguments.get("offset", 0))
                    return {"content": self._previews.part(arguments["id"], offset, limit)}
                if name == WAIT_FOR_RESULT:
                    outcome = await self._handles.wait(
                        call, arguments["handle"], profile.handle_after or 0
                    )
                else:
                    outcome = await helpers.browse(self._forward, call, name, arguments)
            except (UnfitArguments, MCPError) as error:
                return tool_error(str(error))
        elif profile.handle_after:
            outcome = await self._handles.call(call, profile.handle_after)
        else:
            outcome = await self._forward(call)
        if profile.preview_bytes and isinstance(outcome, dict) and not is_task(outcome):
            return self._previews.shorten(outcome, profile.preview_bytes)
        return outcome


def _fitted_list(profile: ClientProfile, original: Raw) -> Raw:
    own = helpers.helpers_for(profile)
    listed: list[Fields] = field({"tools": original}, "tools", list[RawFields], [])
    tools = [tool for tool in listed if field(tool, "name", str) not in own]
    tools += map(dict, own.values())
    for tool in tools:
        if profile.schemas != "original":
            tool["inputSchema"] = rewrite(plain(tool["inputSchema"]), profile.schemas)
        if profile.preview_bytes or profile.handle_after:
            # A client rejects a result that lacks the structured content that was promised.
            tool.pop("outputSchema", None)
    return Raw(encode(tools))
