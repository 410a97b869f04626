"""The system's Firefox, driven by Playwright over WebDriver BiDi.

Playwright sets media features on every page, with a command that Firefox ESR doesn't have. So it
starts this file instead, which starts Firefox and relays between the two, answering that command.
"""

import asyncio
import json
import re
import shlex
import sys

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application
from tornado.websocket import WebSocketHandler, websocket_connect

MISSING_COMMAND = "emulation.setMediaFeaturesOverride"
PREFERENCES = {
    "layout.css.prefers-color-scheme.content-override": 0,  # dark
    "ui.primaryPointerCapabilities": 6,  # a mouse, which a headless Firefox lacks
}
LISTENING = "WebDriver BiDi listening on "


def launch(playwright, program, folder):
    """Its pages are always dark, since their colour scheme can't be set one by one."""
    starter = folder / "firefox"
    command = shlex.join([sys.executable, "-P", __file__, program])
    starter.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    starter.chmod(0o700)
    return playwright.firefox.launch(
        channel="moz-firefox",
        executable_path=starter,
        firefox_user_prefs=PREFERENCES,
    )


class Relay(WebSocketHandler):
    async def open(self):
        self.firefox = await websocket_connect(
            self.settings["firefox"],
            on_message_callback=lambda text: self.write_message(text) if text else self.close(),
        )

    def on_message(self, text):
        command = json.loads(text)
        if command["method"] == MISSING_COMMAND:
            self.write_message({"type": "success", "id": command["id"], "result": {}})
        else:
            self.firefox.write_message(text)


async def main(command):
    firefox = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
    async for output in firefox.stderr:
        line = output.decode(errors="replace")
        if found := re.search(f"{LISTENING}(ws://.*)", line):
            (listener,) = bind_sockets(0, "127.0.0.1")
            relay = Application([("/session", Relay)], firefox=f"{found[1]}/session")
            HTTPServer(relay).add_socket(listener)
            line = f"{LISTENING}ws://127.0.0.1:{listener.getsockname()[1]}\n"
        print(line, end="", file=sys.stderr, flush=True)
    return await firefox.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1:])))
