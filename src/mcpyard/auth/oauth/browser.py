"""Showing a person the link at which they sign in."""

import os
import sys
import threading
import webbrowser


def open_browser(link: str) -> None:
    """Without a desktop, Python would start a text browser, which takes over the terminal."""
    has_desktop = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if has_desktop or sys.platform in ("darwin", "win32"):
        # Some browsers return only when they are closed.
        threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()


def show_link(link: str) -> None:
    print(f"To log in, open this link:\n\n  {link}\n", file=sys.stderr)
    open_browser(link)
