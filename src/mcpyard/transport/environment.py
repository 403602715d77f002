"""What a child process is given of our environment, and where its command is looked for."""

import glob
import os
import re
import shutil
from collections.abc import Mapping

from mcpyard.wire.errors import ConnectionFailed

# What programs need to find their files, their network and their screen. No credentials.
_INHERITED = frozenset(
    """
    HOME LOGNAME PATH SHELL TERM USER LANG LANGUAGE TZ TMPDIR DISPLAY WAYLAND_DISPLAY XAUTHORITY
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE
    CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS APPDATA COMSPEC HOMEDRIVE HOMEPATH LOCALAPPDATA PATHEXT
    PROCESSOR_ARCHITECTURE PROGRAMDATA PROGRAMFILES SYSTEMDRIVE SYSTEMROOT TEMP TMP USERNAME
    USERPROFILE WINDIR
    """.split()  # noqa: SIM905
)
_INHERITED_PREFIXES = ("LC_", "XDG_")

# A shell's profile puts these on PATH, and a program that a desktop starts never reads it.
_USUAL_FOLDERS = (
    "~/.local/bin",
    "~/.cargo/bin",
    "~/.volta/bin",
    "~/.bun/bin",
    "~/.deno/bin",
    "~/.nvm/versions/node/*/bin",
    "~/.local/share/fnm/aliases/default/bin",
    "~/Library/Application Support/fnm/aliases/default/bin",
    "~/.local/share/mise/shims",
    "~/.asdf/shims",
    "~/.pyenv/shims",
    "/opt/homebrew/bin",
    "/home/linuxbrew/.linuxbrew/bin",
    "/usr/local/bin",
)


def child_environment(own: Mapping[str, str]) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.upper() in _INHERITED or name.startswith(_INHERITED_PREFIXES)
    }
    return inherited | dict(own)


def locate(command: str, env: dict[str, str], cwd: str | None) -> tuple[str, dict[str, str]]:
    """The program's full path, and the environment to run it in."""
    path = env.get("PATH", os.defpath)
    if cwd and not os.path.isdir(cwd):
        reason = f"The working directory {cwd} does not exist."
    elif os.path.dirname(command):
        file = os.path.abspath(os.path.join(cwd or "", command))
        if found := shutil.which(file):
            return found, env
        fault = "is not executable" if os.path.exists(file) else "does not exist"
        reason = f"The command {file} {fault}."
    elif found := shutil.which(command, path=path):
        return os.path.abspath(found), env
    elif found := shutil.which(command, path=os.pathsep.join(_usual_folders())):
        # `npx` looks for the `node` beside it on PATH.
        return found, env | {"PATH": os.path.dirname(found) + os.pathsep + path}
    else:
        reason = f"The command {command!r} was not found. Install it, or give its full path."
        reason += f" Searched the usual folders and this PATH: {path}"
    if " " in command:
        reason += ' If it includes arguments, move them to "args".'
    raise ConnectionFailed(reason, sent=False)


def _usual_folders() -> list[str]:
    def version(folder: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", folder)]

    home = glob.escape(os.path.expanduser("~"))
    patterns = (pattern.replace("~", home, 1) for pattern in _USUAL_FOLDERS)
    return [f for p in patterns for f in sorted(glob.glob(p), key=version, reverse=True)]
