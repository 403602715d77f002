"""The listings of all servers, merged into what clients see. Built anew at each change."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from mcpyard.config.model import Config, ToolOverride
from mcpyard.hub.fitting.arguments import ArgumentCheck
from mcpyard.hub.fitting.definitions import mend
from mcpyard.hub.fitting.schemas import rewrite
from mcpyard.hub.guards.pins import PINNED_LISTS, Pins
from mcpyard.hub.listing import Listing
from mcpyard.hub.names import public_name
from mcpyard.hub.uris import Links, UriRoutes, markers_for
from mcpyard.server.tools import DEPRECATION_NOTICE
from mcpyard.store.definitions import Definition
from mcpyard.wire import headers
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, RawFields, encode, field, plain
from mcpyard.wire.methods import LISTS, PROMPTS, RESOURCES, SEPARATOR, TEMPLATES, TOOLS, ListKind
from mcpyard.wire.types import REPLACED_BY

_decode_item = msgspec.json.Decoder(RawFields).decode
_NOTHING = Raw(b"null")
_APP_KEYS = ("ui/resourceUri", "openai/outputTemplate")


class Offer(Struct):
    """Where a public name or URI leads."""

    kind: ListKind
    key: str
    name: str
    mirrored: headers.ParamPaths | None = None
    check: ArgumentCheck | None = None
    definition: Raw = _NOTHING

    def argument_schema(self) -> dict[str, Any]:
        definition = plain(self.definition)
        if self.kind is PROMPTS:
            return {"properties": {given["name"]: {} for given in definition.get("arguments", ())}}
        return definition["inputSchema"] if self.kind is TOOLS else {}

    def takes(self, argument: str, is_named: bool = True) -> bool:
        """Whether it declares the argument, or the one that holds it.

        A bare schema may take any or none, so only a rule that names the tool can vouch for it.
        """
        definition = plain(self.definition)
        if definition is None:  # It is withheld, so its definition counts for nothing yet.
            return True
        if self.kind is TOOLS:
            declared = rewrite(schema := definition["inputSchema"], "plain")["properties"]
            if not declared and "properties" not in schema:
                return is_named
        elif self.kind is PROMPTS:
            declared = [given["name"] for given in definition.get("arguments", ())]
        else:
            return False
        return argument in declared or argument.partition(".")[0] in declared


class Note(Struct, frozen=True):
    """Something that the hub did to a definition, and why."""

    server: str
    subject: str
    action: str
    reason: str

    def __str__(self) -> str:
        return f"{self.server}: {self.subject} is {self.action}: {self.reason}."


class Catalogue:
    def __init__(
        self, config: Config, listings: Mapping[str, Listing | None], links: Links, pins: Pins
    ) -> None:
        self._pins = pins
        # By kind and public name, with the change's id.
        self.withheld: dict[tuple[ListKind, str], tuple[Offer, str]] = {}
        self._config = config
        self.prefixes = {key: config.prefix_of(key) for key in listings}
        self.markers = markers_for(list(listings))
        self.routes = UriRoutes(self.markers, links)
        self.offers: dict[ListKind, dict[str, Offer]] = {kind: {} for kind in LISTS.values()}
        self.notes: list[Note] = []
        self.listings = {key: listing for key, listing in listings.items() if listing}
        self.routes.readers += [
            k for k, v in self.listings.items() if "resources" in v.capabilities
        ]
        for kind in (RESOURCES, TEMPLATES, TOOLS, PROMPTS):  # A tool may point at a resource.
            self._merge(kind)
        self.instructions = {
            key: listing.instructions
            for key, listing in self.listings.items()
            if listing.instructions and not self._withholds_instructions(key, listing.instructions)
        }

    def prefix_owner(self, name: str) -> str | None:
        """The server with the longest prefix that this name begins with."""
        owners = (k for k, p in self.prefixes.items() if p and name.startswith(p + SEPARATOR))
        return max(owners, key=lambda key: len(self.prefixes[key]), default=None)

    def _merge(self, kind: ListKind) -> None:
        for key, listing in self.listings.items():
            originals = set()
            for raw in listing.items(kind):
                subject = f"an entry among its {kind.key}"
                try:
                    item: Fields = _decode_item(raw)
                    original = field(item, kind.identifier, str)
                    if not original:
                        raise MCPError(f"it has no `{kind.identifier}`")
                    subject = repr(original)
                    originals.add(original)
                    if kind is TOOLS and not self._is_wanted(key, original):
                        continue
                    if self._withholds(kind, key, original, raw):
                        continue
                    faults = mend(kind, item)
                    admit = self._admit_named if kind in (TOOLS, PROMPTS) else self._admit_resource
                    admit(kind, key, original, item)
                except (MCPError, msgspec.DecodeError) as fault:
                    self.notes.append(Note(key, subject, "set aside", str(fault)))
                else:
                    self.notes += [Note(key, subject, "mended", fault) for fault in faults]
            if kind is TOOLS:
                self._note_unused_settings(key, originals)

    def _is_wanted(self, key: str, name: str) -> bool:
        entry = self._config.servers[key]
        if name in entry.tools and entry.tools[name].disabled:
            return False
        return entry.include_tools is None or name in entry.include_tools

    def _withholds(self, kind: ListKind, key: str, name: str, raw: Raw) -> bool:
        if not (self._config.servers[key].pin and kind in PINNED_LISTS):
            return False
        subject = repr(name) if kind is TOOLS else f"the {PINNED_LISTS[kind]} {name!r}"
        change = self._unaccepted(key, subject, Definition.of(PINNED_LISTS[kind], name, raw))
        if change is None:
            return False
        if kind is TOOLS:
            public = self._public_tool_name(key, name)
        elif kind is PROMPTS:
            public = public_name(self.prefixes[key], name, self._config.settings.max_name_length)
        else:  # Its URIs must not pass to another server meanwhile.
            public = self.routes.claim_template(name, key)
        self.withheld[kind, public] = Offer(kind, key, name), change
        return True

    def _withholds_instructions(self, key: str, text: str) -> bool:
        return self._config.servers[key].pin and bool(
            self._unaccepted(key, "the text of its instructions", Definition.of_instructions(text))
        )

    def _unaccepted(self, key: str, subject: str, definition: Definition) -> str | None:
        change = self._pins.withheld_as(key, definition)
        if change and not self._pins.is_reviewing:
            reason = f"its definition is new; see `mcpyard approvals changes` ({change})"
            self.notes.append(Note(key, subject, "withheld", reason))
        return change

    def _public_tool_name(self, key: str, name: str) -> str:
        override = self._config.servers[key].tools.get(name, ToolOverride())
        limit = self._config.settings.max_name_length
        return public_name(self.prefixes[key], override.name or name, limit)

    def _note_unused_settings(self, key: str, tools: set[str]) -> None:
        entry = self._config.servers[key]
        for name in dict.fromkeys([*entry.tools, *(entry.include_tools or ())]):
            if name not in tools:
                reason = "the server has no such tool"
                self.notes.append(
                    Note(key, repr(name), "named in the configuration in vain", reason)
                )

    def _admit_resource(self, kind: ListKind, key: str, original: str, item: Fields) -> None:
        claim = self.routes.claim if kind is RESOURCES else self.routes.claim_template
        public = item[kind.identifier] = claim(original, key)
        self.offers[kind][public] = Offer(kind, key, original, definition=Raw(encode(item)))
        if public != original:
            reason = "another server has that URI"
            self.notes.append(Note(key, repr(original), f"offered as {public}", reason))

    def _admit_named(self, kind: ListKind, key: str, original: str, item: Fields) -> None:
        """Raises why the item cannot be offered."""
        entry, prefix = self._config.servers[key], self.prefixes[key]
        override = (entry.tools.get(original) if kind is TOOLS else None) or ToolOverride()
        name = override.name or original
        limit = self._config.settings.max_name_length
        public = item["name"] = public_name(prefix, name, limit)
        mended = public != (prefix + SEPARATOR if prefix else "") + name
        owner = self.prefix_owner(public)
        if owner not in (None, key) and not (prefix and mended):
            raise MCPError(f"its name lies under the prefix of {owner}")
        if taken := self.offers[kind].get(public):
            raise MCPError(f"{taken.key} already offers the name {public}")
        offer = Offer(kind, key, original)
        if kind is TOOLS:
            offer.mirrored = _mirrored(item)
            offer.check = ArgumentCheck(item["inputSchema"]) if entry.validate else None
            if "_meta" in item:
                self._relink_app(key, item)
                self._rename_successor(key, item)
            if override.description is not None or override.hint:
                own = field(item, "description", str)
                parts = own if override.description is None else override.description, override.hint
                item["description"] = "\n\n".join(filter(None, parts))
        offer.definition = Raw(encode(item))
        self.offers[kind][public] = offer
        if mended:
            reason = f"names are limited to {limit} letters, digits, _ and -"
            self.notes.append(Note(key, repr(original), f"offered as {public}", reason))

    def _rename_successor(self, key: str, tool: Fields) -> None:
        """A deprecated tool must name its successor as the client will see it."""
        meta = field(tool, "_meta", dict, {})
        if isinstance(successor := meta.get(REPLACED_BY), str):
            public = self._public_tool_name(key, successor)
            notices = map(DEPRECATION_NOTICE.format, (successor, public))
            tool["description"] = field(tool, "description", str, "").replace(
                next(notices), next(notices), 1
            )
            tool["_meta"] = meta | {REPLACED_BY: public}

    def _relink_app(self, key: str, tool: Fields) -> None:
        """A tool with a user interface names the resource that holds it."""
        meta = field(tool, "_meta", dict, {})
        for holder, name in [
            (meta.get("ui"), "resourceUri"),
            *((meta, name) for name in _APP_KEYS),
        ]:
            if isinstance(holder, dict) and isinstance(uri := holder.get(name), str):
                holder[name] = self.routes.claim(uri, key)
                tool["_meta"] = meta


def _mirrored(tool: Fields) -> headers.ParamPaths | None:
    schema = tool.get("inputSchema")
    if schema is None or headers.ANNOTATION.encode() not in encode(schema):
        return None
    try:
        return headers.param_paths(plain(schema))
    except ValueError as fault:
        raise MCPError(str(fault)) from None
