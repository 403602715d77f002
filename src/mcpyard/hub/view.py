"""What one endpoint shows of a workspace: what its bundles have and its policy allows."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import Raw

from mcpyard.core.call import Result
from mcpyard.hub.bundles import Selection
from mcpyard.hub.catalogue import Catalogue, Note, Offer
from mcpyard.hub.finding import Searchable
from mcpyard.hub.guards.policy import Policy, Ruling
from mcpyard.hub.links import relink
from mcpyard.hub.listing import Listing
from mcpyard.hub.patterns import Pattern, Spellings
from mcpyard.wire.fields import encode, present
from mcpyard.wire.methods import (
    BASIC_CAPABILITIES,
    LISTS,
    RESOURCES,
    SEPARATOR,
    TEMPLATES,
    TOOLS,
    ListKind,
)
from mcpyard.wire.uritemplate import UriTemplate


class View:
    """Every way to a server starts from one of these, so what is not here cannot be reached."""

    def __init__(self, catalogue: Catalogue, selection: Selection | None, policy: Policy) -> None:
        self.selection = selection
        self.policy = policy
        self.routes = catalogue.routes
        self._catalogue = catalogue
        self.servers = [
            key for key in catalogue.prefixes if not selection or selection.may_use(key)
        ]
        self.prefixes = {key: catalogue.prefixes[key] for key in self.servers}
        self.markers = {key: catalogue.markers[key] for key in self.servers}
        self.offers: dict[ListKind, dict[str, Offer]] = {kind: {} for kind in catalogue.offers}
        self.rulings: dict[ListKind, dict[str, Ruling]] = {kind: {} for kind in catalogue.offers}
        self._restricted = {key for key in self.servers if policy.restricts(key)}
        for kind, offers in catalogue.offers.items():
            for public, offer in offers.items():
                self._take(kind, public, offer)
        self.pages = {
            kind: Raw(encode([offer.definition for offer in self.offers[kind].values()]))
            for kind in LISTS.values()
        }
        contributing = {offer.key for offers in self.offers.values() for offer in offers.values()}
        self.heard = (
            contributing if selection else contributing | ({*self.servers} - self._restricted)
        )
        """The servers whose instructions and stray logs concern this view's clients."""

    def _take(self, kind: ListKind, public: str, offer: Offer) -> None:
        key, ruling = offer.key, None
        if self.is_limited(key):
            spellings = (
                self._spellings(key, offer.name)
                if kind is RESOURCES
                else Spellings.of_name(offer.name)
            )
            if self.selection and not self.selection.has(key, spellings):
                return
            if ruling := self.policy.ruling(key, spellings, offer.takes, offer.argument_schema):
                self.rulings[kind][public] = ruling
        if not (ruling and ruling.always_denies):
            self.offers[kind][public] = offer

    def is_limited(self, key: str) -> bool:
        return self.selection is not None or key in self._restricted

    def meant_by(self, kind: ListKind, name: str) -> Offer | None:
        """For the record of a refusal, and so also what is not offered here."""
        withheld = self._catalogue.withheld.get((kind, name))
        return withheld[0] if withheld else self._catalogue.offers[kind].get(name)

    def withheld(self, kind: ListKind, name: str) -> str | None:
        """The id of the change that keeps this tool or prompt from being offered."""
        if (kind, name) not in self._catalogue.withheld:
            return None
        offer, change = self._catalogue.withheld[kind, name]
        is_ours = not self.selection or self.selection.has(offer.key, Spellings.of_name(offer.name))
        return change if is_ours else None

    def in_bundle(self, key: str, uri: str) -> bool:
        return self.selection is None or self.selection.has(key, self._spellings(key, uri))

    def resource_ruling(self, key: str, uri: str) -> Ruling | None:
        if key not in self._restricted:
            return None
        return self.policy.ruling(key, self._spellings(key, uri), takes=lambda *_: False)

    def has_resource(self, key: str, uri: str) -> bool:
        ruling = self.resource_ruling(key, uri)
        return self.in_bundle(key, uri) and not (ruling and ruling.always_denies)

    def _spellings(self, key: str, uri: str) -> Spellings:
        fitting = [t.text for t in self._templates.get(key, ()) if t.match(uri) is not None]
        return Spellings.of_uri(uri, fitting, listed=(key, uri) in self._listed)

    @cached_property
    def _listed(self) -> set[tuple[str, str]]:
        return {(offer.key, offer.name) for offer in self._catalogue.offers[RESOURCES].values()}

    @cached_property
    def _templates(self) -> dict[str, list[UriTemplate]]:
        templates: dict[str, list[UriTemplate]] = {}
        # Rules and exclusions that name a template hold while it is withheld, too.
        withheld = [o for o, _ in self._catalogue.withheld.values() if o.kind is TEMPLATES]
        for offer in (*self._catalogue.offers[TEMPLATES].values(), *withheld):
            with suppress(ValueError):
                templates.setdefault(offer.key, []).append(UriTemplate(offer.name))
        return templates

    def relink(self, key: str, result: Result) -> None:
        if key in self.routes.readers:  # Links from any other server lead outside MCP.
            relink(result, lambda uri: self.routes.link(uri, key))

    def prefix_owner(self, name: str) -> str | None:
        owner = self._catalogue.prefix_owner(name)
        return owner if owner in self.prefixes else None

    @cached_property
    def searchable(self) -> list[Searchable]:
        tools = self.offers[TOOLS].items()
        return [Searchable(name, o.key, o.name, bytes(o.definition)) for name, o in tools]

    @cached_property
    def discovery(self) -> Result:
        listings = {
            k: listing for k, listing in self._catalogue.listings.items() if k in self.heard
        }
        return present(
            capabilities=_capabilities(listings), instructions=self._instructions(listings)
        )

    def _instructions(self, keys: Collection[str]) -> str | None:
        sections = []
        for key in keys:
            if text := self._catalogue.instructions.get(key, "").strip():
                prefix = self.prefixes[key]
                naming = f"\n\nIts tools and prompts are named {prefix}{SEPARATOR}NAME." * bool(
                    prefix
                )
                alone = len(self.prefixes) == 1 and not prefix
                sections.append(text if alone else f"# Server {key}{naming}\n\n{text}")
        return "\n\n".join(sections) or None

    def notes(self, keys: Collection[str]) -> list[Note]:
        """What is named in vain. Those of the servers that are not listed here get the benefit."""
        unknown = set(keys) - self._catalogue.listings.keys()
        offers = [offer for offers in self._catalogue.offers.values() for offer in offers.values()]
        offers += [offer for offer, _ in self._catalogue.withheld.values()]

        def idle(where: str, patterns: list[Pattern]) -> list[Note]:
            reason = "it matches nothing that is listed as SERVER__NAME or SERVER__URI"
            return [
                Note(where, f"the pattern {pattern.text!r}", "without effect", reason)
                for pattern in patterns
                if not any(map(pattern.may_match, unknown))
                and not any(pattern.matches(offer.key, offer.name) for offer in offers)
                and not self._reaches_template(pattern.text)
            ]

        notes = idle("policy", self.policy.patterns)
        for number, rule, pattern in self.policy.rules:
            if rule.when and not any(map(pattern.may_match, unknown)):
                matched = [offer for offer in offers if pattern.matches(offer.key, offer.name)]
                for argument in rule.when:
                    if matched and not any(offer.takes(argument) for offer in matched):
                        why = f"nothing that it matches declares the argument {argument!r}"
                        notes.append(Note("policy", f"rule {number}", "likely without effect", why))
        if self.selection:
            where = f"bundle {' and '.join(self.selection.names)}"
            notes += idle(where, self.selection.own_patterns)
            notes += [
                Note(where, f"the bundle {name!r}", "without effect", "there is no such bundle")
                for name in self.selection.missing
            ]
        return notes

    def _reaches_template(self, text: str) -> bool:
        return any(
            template.match(text.removeprefix(key + SEPARATOR)) is not None
            for key, templates in self._templates.items()
            for template in templates
        )


def _capabilities(listings: dict[str, Listing]) -> dict[str, Any]:
    """Servers come and go, so the basic ones are declared whoever is there at the moment."""
    capabilities = dict(BASIC_CAPABILITIES)
    for listing in reversed(listings.values()):
        for group in ("extensions", "experimental"):
            if isinstance(more := listing.capabilities.get(group), dict) and more:
                capabilities[group] = capabilities.get(group, {}) | more
    return capabilities
