"""Debian's Chromium, for the console's tests and its benchmark."""

import os
import shutil
from typing import Any

from gpu_sandbox import programs

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def launch_options() -> dict[str, Any]:
    """For Playwright. Where Chromium is not installed, it is unpacked into the sandbox's cache."""
    if installed := shutil.which("chromium"):
        return {"executable_path": installed, "args": _OFFLINE}
    root = programs.debian_with_dependencies("chromium", ["chromium", "fonts-dejavu-core"])
    fonts = root / "fonts.conf"
    fonts.write_text(
        f"<fontconfig><dir>{root}/usr/share/fonts</dir><dir>/usr/share/fonts</dir>"
        f"<cachedir>{root}/font-cache</cachedir><match><edit name='family' mode='append'>"
        "<string>DejaVu Sans</string></edit></match></fontconfig>"
    )
    libraries = (*root.glob("**/lib/*-linux-gnu"), *root.glob("usr/lib/*-linux-gnu/pulseaudio"))
    variables = {"LD_LIBRARY_PATH": ":".join(map(str, libraries)), "FONTCONFIG_FILE": str(fonts)}
    return {
        "executable_path": root / "usr/lib/chromium/chromium",
        "args": _OFFLINE,
        "env": {**os.environ, **variables},
    }
