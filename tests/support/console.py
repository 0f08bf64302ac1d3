"""`kubectl gpu ui` as a process, and a browser to look at it with."""

import contextlib
import shlex
import signal
import subprocess

from playwright.sync_api import expect, sync_playwright

from benchmarks import browser

expect.set_options(timeout=60_000)


def within(sandbox, *command):
    """In the sandbox's network. To enter its PID namespace nsenter would fork, and keep our signals."""
    return [word for word in sandbox.inside(command) if not word.startswith("--pid=")]


@contextlib.contextmanager
def serving(*command, **options):
    """Yields the console's address. It must end at Ctrl-C, and have logged no error."""
    with subprocess.Popen(
        [*command, "--no-open"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background ignores the signal, and that is inherited.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:"), process.stderr.read()
            yield address
        finally:
            process.send_signal(signal.SIGINT)
            errors = process.stderr.read()
        assert (process.wait(), len(errors.splitlines())) == (130, 1), errors


@contextlib.contextmanager
def chromium(sandbox=None):
    """With a sandbox, it runs in that one's network."""
    options = browser.launch_options()
    if sandbox:
        command = shlex.join(sandbox.inside([options["executable_path"]]))
        options["executable_path"] = script = sandbox.folder / "cache/chromium"
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(**options)


@contextlib.contextmanager
def opened(chromium, address, **options):
    """The page must break no rule of its content policy, and fetch nothing from elsewhere."""
    page, complaints = chromium.new_page(**options), []
    origin = "/".join(address.split("/")[:3])
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    page.on("console", lambda line: "net::ERR" in line.text or complaints.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(origin) or complaints.append(sent.url))
    with contextlib.closing(page):
        page.goto(address)
        expect(page.locator("#status")).to_have_text("● Live")
        yield page
    assert complaints == []
