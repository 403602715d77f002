"""`npx` and `uvx`, which download a server before they run it.

They get a cache of their own, since one shared with the user would let a server change what the
user runs next. Without a network, the package is first fetched by a command that does not run it.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from mcpyard.transport.sandbox.needs import UV_PYTHONS
from mcpyard.transport.sandbox.paths import upwards

CACHE = "/var/cache/packages"  # As the server sees it.
SETTINGS_FILES = (".npmrc", "uv.toml")
SETTINGS_PREFIXES = ("NPM_CONFIG_", "UV_")
OFFLINE = {"npm_config_offline": "true", "UV_OFFLINE": "1"}
RUNNING_NOTHING = {
    "npm_config_ignore_scripts": "true",
    "npm_config_script_shell": "/bin/sh",
    "UV_NO_BUILD": "1",
}

# The options that are followed by a value, which must not be taken for the package.
_VALUED = """
    -p --package --registry --loglevel --userconfig --node-options --from -w --with --python --index
    --with-requirements --default-index -i --index-url --extra-index-url -f --find-links -c
    --constraints --overrides --prerelease --resolution --exclude-newer --index-strategy --env-file
    --directory --refresh-package --python-preference --config-file --color --link-mode
""".split()  # noqa: SIM905


def uses_cache(program: str) -> bool:
    return os.path.basename(program) in ("npx", "uvx", "uv")


def cache_variables() -> dict[str, str]:
    pythons = Path.home() / UV_PYTHONS
    return {
        "npm_config_cache": f"{CACHE}/npm",
        "npm_config_update_notifier": "false",
        "npm_config_audit": "false",
        "UV_CACHE_DIR": f"{CACHE}/uv",
        "UV_TOOL_DIR": f"{CACHE}/tools",
        "UV_PYTHON_INSTALL_DIR": str(pythons) if os.path.isdir(pythons) else f"{CACHE}/python",
        "UV_LINK_MODE": "copy",
    }


def fetching_command(program: str, arguments: Sequence[str], cwd: Path) -> list[str] | None:
    """None if the command has nothing to download."""
    name, start = os.path.basename(program), 0
    if name == "uv" and list(arguments[:2]) == ["tool", "run"]:
        name, start = "uvx", 2
    while start < len(arguments) and arguments[start].startswith("-"):
        start += 2 if arguments[start] in _VALUED else 1
    if name not in ("npx", "uvx") or start >= len(arguments):
        return None
    package, options = arguments[start], [word for word in arguments[:start] if word != "--"]
    given = {word.partition("=")[0] for word in options}
    if name == "uvx":
        source = [] if "--from" in given else ["--from", package]
        return [program, *options, *source, "/bin/true"]
    if given & {"-p", "--package"}:
        return [program, "--yes", *options, "--call", ":"]
    if _is_installed(package, program, cwd):
        return None
    return [program, "--yes", *options, "--package", package, "--call", ":"]


def _is_installed(package: str, npx: str, cwd: Path) -> bool:
    places = [Path(npx).parent]
    places += [f / part for f in upwards(cwd) for part in ("node_modules", "node_modules/.bin")]
    return any(os.path.exists(place / package) for place in places)
