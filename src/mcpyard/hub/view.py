"""The part of a workspace that one endpoint shows: all of it, or one bundle."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import Raw

from mcpyard.core.call import Result
from mcpyard.hub.bundles import Selection
from mcpyard.hub.catalogue import Catalogue, Note, Offer
from mcpyard.hub.finding import Searchable
from mcpyard.hub.listing import Listing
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

    def __init__(self, catalogue: Catalogue, selection: Selection | None) -> None:
        self.selection = selection
        self.routes = catalogue.routes
        self._catalogue = catalogue
        self.servers = [
            key for key in catalogue.prefixes if not selection or selection.may_use(key)
        ]
        self.prefixes = {key: catalogue.prefixes[key] for key in self.servers}
        self.markers = {key: catalogue.markers[key] for key in self.servers}
        self.offers: dict[ListKind, dict[str, Offer]] = {
            kind: {public: offer for public, offer in offers.items() if self._shows(kind, offer)}
            for kind, offers in catalogue.offers.items()
        }
        self.pages = {
            kind: Raw(encode([offer.definition for offer in self.offers[kind].values()]))
            for kind in LISTS.values()
        }
        contributing = {offer.key for offers in self.offers.values() for offer in offers.values()}
        self.heard = contributing if selection else set(self.servers)
        """The servers whose instructions and stray logs concern this view's clients."""

    def _shows(self, kind: ListKind, offer: Offer) -> bool:
        if kind is RESOURCES:
            return self.has_resource(offer.key, offer.name)
        return self.selection is None or self.selection.has(offer.key, offer.name)

    def has_resource(self, key: str, uri: str) -> bool:
        if self.selection is None:
            return True
        fitting = [t.text for t in self._templates.get(key, ()) if t.match(uri) is not None]
        return self.selection.has_resource(key, uri, fitting, listed=(key, uri) in self._listed)

    @cached_property
    def _listed(self) -> set[tuple[str, str]]:
        return {(offer.key, offer.name) for offer in self._catalogue.offers[RESOURCES].values()}

    @cached_property
    def _templates(self) -> dict[str, list[UriTemplate]]:
        templates: dict[str, list[UriTemplate]] = {}
        for offer in self._catalogue.offers[TEMPLATES].values():
            with suppress(ValueError):
                templates.setdefault(offer.key, []).append(UriTemplate(offer.name))
        return templates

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

    def _instructions(self, listings: dict[str, Listing]) -> str | None:
        sections = []
        for key, listing in listings.items():
            if text := (listing.instructions or "").strip():
                prefix = self.prefixes[key]
                naming = f"\n\nIts tools and prompts are named {prefix}{SEPARATOR}NAME." * bool(
                    prefix
                )
                alone = len(self.prefixes) == 1 and not prefix
                sections.append(text if alone else f"# Server {key}{naming}\n\n{text}")
        return "\n\n".join(sections) or None

    def notes(self) -> list[Note]:
        """What the bundle names in vain. Servers that have yet to be listed get the benefit."""
        if self.selection is None:
            return []
        where, catalogue = f"bundle {self.selection.name}", self._catalogue
        unknown = catalogue.prefixes.keys() - catalogue.listings.keys()
        offers = [offer for offers in catalogue.offers.values() for offer in offers.values()]
        idle = [
            pattern.text
            for pattern in self.selection.own_patterns
            if not any(map(pattern.may_match, unknown))
            and not any(pattern.matches(offer.key, offer.name) for offer in offers)
            and not self._reaches_template(pattern.text)
        ]
        reason = "it matches nothing that is listed as SERVER__NAME or SERVER__URI"
        return [Note(where, f"the pattern {text!r}", "without effect", reason) for text in idle] + [
            Note(where, f"the bundle {name!r}", "without effect", "there is no such bundle")
            for name in self.selection.missing
        ]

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
