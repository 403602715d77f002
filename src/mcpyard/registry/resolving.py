"""From an entry and an administrator's values to a way to start it. Nothing is run here."""

import re
import shlex
from collections import Counter
from urllib.parse import urlsplit

from msgspec import Struct

from mcpyard.config.model import ServerEntry
from mcpyard.core.faults import Invalid
from mcpyard.core.secrets import is_secret_name
from mcpyard.registry.document import Argument, Package, Pair, ServerJson, Templated, Transport
from mcpyard.registry.inputs import InputForm, Word
from mcpyard.wire.headers import TOKEN

_RUNNERS = {"npm": ["npx", "-y"], "pypi": ["uvx"], "oci": ["docker", "run", "-i", "--rm"]}
_INDEX_OPTIONS = {"npm": "--registry", "pypi": "--default-index"}
# A runner also takes paths, URLs and repositories, which an entry must not pass off as a package.
_IDENTIFIERS = {
    "npm": r"(@[\w~][\w.~-]*/)?[A-Za-z0-9][\w.~-]*(?<!\.tgz)(?<!\.tar)(?<!\.gz)",
    "pypi": r"[A-Za-z0-9][\w.-]*(?<!\.whl)(?<!\.zip)(?<!\.gz)(\[[\w,.-]+\])?",
    "oci": r"[A-Za-z0-9][\w.:/@-]*",
}
_VERSION = r"[A-Za-z0-9][\w.+!-]*(?<!\.tgz)(?<!\.tar)(?<!\.gz)"
_VARIABLE_NAME = r"[A-Za-z_][\w.-]*"
_STEERS_RUNNER = re.compile(
    r"(PATH|HOME|SHELL|COMSPEC|ENV|BASH_ENV|NODE_(OPTIONS|PATH)|.*_PROXY)$"
    r"|NODE_(EXTRA|TLS)_|NPM_|UV_|PIP_|PYTHON|DOCKER_|LD_|DYLD_|SSL_|XDG_|GIT_",
    re.IGNORECASE,
)


class Resolved(Struct):
    via: str
    entry: ServerEntry
    shown: str  # The command or the URL.
    environment: dict[str, str]
    headers: dict[str, str]
    cautions: list[str]


def ways_of(server: ServerJson) -> dict[str, Package | Transport]:
    """By the names that choose them: npm, remote, remote-2 and so on."""
    ways: dict[str, Package | Transport] = {}
    seen: Counter[str] = Counter()
    offered: list[Package | Transport] = [*server.packages, *server.remotes]
    for way in offered:
        kind = way.registry_type if isinstance(way, Package) else "remote"
        seen[kind] += 1
        ways.setdefault(kind if seen[kind] == 1 else f"{kind}-{seen[kind]}", way)
    return ways


def obstacle(way: Package | Transport) -> str | None:
    """Why the hub cannot start it."""
    if isinstance(way, Transport):
        strays = [pair.name for pair in way.headers if not TOKEN.fullmatch(pair.name)]
        return f"{strays[0]!r} cannot be a header" if strays else None
    kind = way.registry_type
    if kind not in _RUNNERS:
        return "the hub starts only npm, pypi and oci packages"
    if way.transport.type != "stdio":
        return "it listens on a port, so run it yourself and give its URL to `mcpyard add`"
    checks = [(_IDENTIFIERS[kind], way.identifier, "a package's name")]
    checks += [(_VERSION, way.version, "a version")] if way.version else []
    checks += [(_VARIABLE_NAME, pair.name, "a variable") for pair in way.environment_variables]
    for pattern, text, noun in checks:
        if not re.fullmatch(pattern, text, re.ASCII):
            return f"{text[:80]!r} cannot be {noun}"
    return None


def resolve(server: ServerJson, via: str | None, form: InputForm) -> Resolved:
    """Without `via`, by the first way that the hub can start."""
    ways = ways_of(server)
    if not ways:
        raise Invalid("", f"{server.name} has no package and no remote, so nothing can be started.")
    if via and via not in ways:
        raise Invalid("via", f"{server.name} offers {', '.join(map(repr, ways))}.")
    obstacles = {label: obstacle(ways[label]) for label in ([via] if via else ways)}
    label = next((label for label, found in obstacles.items() if not found), None)
    if label is None:
        reasons = "; ".join(f"{label!r}: {found}" for label, found in obstacles.items())
        raise Invalid("", f"{server.name} cannot be started. {reasons}.")
    way = ways[label]
    resolved = (
        _command(label, way, form) if isinstance(way, Package) else _address(label, way, form)
    )
    _mark_secrets(resolved.entry, form)
    return resolved


def _mark_secrets(entry: ServerEntry, form: InputForm) -> None:
    """The hub keeps out of its logs the values of variables whose names sound secret."""
    known = {value for name, value in entry.env.items() if is_secret_name(name)}
    values = {word.configured for words in form.secrets.values() for word in words}
    for number, value in enumerate(sorted(values - known), 1):
        entry.env[f"MCPYARD_SECRET_{number}"] = value


def _pairs(pairs: list[Pair], form: InputForm) -> dict[str, Word]:
    return {pair.name: word for pair in pairs for word in form.words(pair.name, pair)}


def _configured(words: dict[str, Word]) -> dict[str, str]:
    return {name: word.configured for name, word in words.items()}


def _shown(words: dict[str, Word]) -> dict[str, str]:
    return {name: word.shown for name, word in words.items()}


def _address(via: str, remote: Transport, form: InputForm) -> Resolved:
    template = Templated(value=remote.url, variables=remote.variables, is_required=True)
    [url] = form.words("url", template)
    headers = _pairs(remote.headers, form)
    entry = ServerEntry(
        url=url.configured,
        headers=_configured(headers),
        type="sse" if remote.type == "sse" else "http",
    )
    cautions = ["The connection is not encrypted."] * url.shown.startswith("http:")
    return Resolved(via, entry, url.shown, {}, _shown(headers), cautions)


def _command(via: str, package: Package, form: InputForm) -> Resolved:
    kind = package.registry_type
    runner = _RUNNERS[kind]
    options = _arguments(package.runtime_arguments, form)
    while options and options[0].shown in runner[1:]:  # Publishers often spell these out.
        del options[0]
    environment = _pairs(package.environment_variables, form)
    cautions = _cautions(package, options, environment)
    target = _target(package, names_source=any(word.shown == "--from" for word in options))
    if kind == "oci":
        for name in list(environment):
            # By name, a value stays out of the process list; but docker itself would obey some.
            value = environment.pop(name).pieces if _STEERS_RUNNER.match(name) else None
            setting = Word.of(name) if value is None else Word(Word.of(f"{name}=").pieces + value)
            options += [Word.of("-e"), setting]
    elif package.registry_base_url:
        about = f"Where to fetch the package, if not where {runner[0]} usually does."
        for index in form.words("registryBaseUrl", Templated(description=about)):
            options += [Word.of(_INDEX_OPTIONS[kind]), index]
    words = [*map(Word.of, runner), *options, Word.of(target)]
    words += _arguments(package.package_arguments, form)
    entry = ServerEntry(
        command=runner[0],
        args=[word.configured for word in words[1:]],
        env=_configured(environment),
    )
    shown = shlex.join(word.shown for word in words)
    return Resolved(via, entry, shown, _shown(environment), {}, cautions)


def _target(package: Package, *, names_source: bool) -> str:
    name, version = package.identifier, package.version
    if package.registry_type != "oci":
        return f"{name}@{version}" if version and not names_source else name
    if package.registry_base_url and not re.match(r"[^/]*[.:][^/]*/", name):
        name = f"{urlsplit(package.registry_base_url).netloc.rpartition('@')[2].lstrip('-')}/{name}"
    return f"{name}:{version}" if version and ":" not in name.rpartition("/")[2] else name


def _arguments(arguments: list[Argument], form: InputForm) -> list[Word]:
    words = []
    for argument in arguments:
        name = argument.value_hint or argument.name.lstrip("-") or "argument"
        is_switch = argument.format == "boolean" and argument.value is None
        for value in form.words(name, argument, repeated=argument.is_repeated):
            text = "".join(piece.text for piece in value.pieces)
            if argument.type == "positional":
                words.append(value)
            elif not text or (is_switch and text == "true"):
                words.append(Word.of(argument.name))
            elif not (is_switch and text == "false"):
                words += [Word.of(argument.name), value]
    return words


def _cautions(package: Package, options: list[Word], environment: dict[str, Word]) -> list[str]:
    kind = package.registry_type
    runner, found = _RUNNERS[kind][0], []
    if options:
        given = shlex.join(word.shown for word in options)
        found.append(
            f"These go to {runner} itself, and can change what it runs or reaches: {given}"
        )
    if kind != "oci" and (steering := list(filter(_STEERS_RUNNER.match, environment))):
        found.append(f"These variables can change what {runner} runs: {', '.join(steering)}")
    if kind != "oci" and package.registry_base_url:
        found.append(
            f"The package is said to be at {package.registry_base_url}. {runner} asks the index "
            "that it is set up with, unless you set registryBaseUrl."
        )
    if not package.version and ":" not in package.identifier.rpartition("/")[2]:
        found.append("No version of the package is named, so what runs can change at any time.")
    if package.runtime_hint not in ("", runner):
        found.append(f"The entry suggests {package.runtime_hint!r}, but the hub uses {runner}.")
    if package.file_sha256:
        found.append(f"The entry has a fileSha256, which {runner} does not check.")
    return found
