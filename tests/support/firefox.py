"""Headless Firefox, driven through Marionette: Playwright can drive only its own build, which no registry holds."""

import contextlib
import json
import socket
import subprocess
import time
from urllib.parse import urlsplit

from support.browser import PATIENCE_MS
from support.tools import require

_ELEMENT = "element-6066-11e4-a52e-4f735466cecf"  # WebDriver's key for an element's id


def until(condition):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


class Firefox:
    """A message is its length, a colon and JSON."""

    def __init__(self, stream):
        self._stream = stream
        self._read()  # the greeting
        self.send("NewSession")

    def send(self, command, **arguments):
        message = json.dumps([0, 1, f"WebDriver:{command}", arguments]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read()
        assert not error, error
        return result.get("value") if result else None

    def _read(self):
        digits = b""
        while (byte := self._stream.read(1)).isdigit():
            digits += byte
        return json.loads(self._stream.read(int(digits)))

    def evaluate(self, function, *, in_frame=False):
        self.send("SwitchToFrame", id=None)
        if in_frame:
            self.send("SwitchToFrame", id=0)
        return self.send("ExecuteScript", script=f"return ({function})()", args=[])

    def click(self, selector):
        self.send("SwitchToFrame", id=None)
        self.send("ElementClick", id=self.send("FindElement", using="css selector", value=selector)[_ELEMENT])


@contextlib.contextmanager
def firefox(profile, allowed):
    """It reaches only the ports of the `allowed` addresses: all else goes to a proxy of ours that refuses it."""
    program = require("firefox-esr")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        preferences = {
            "marionette.port": 0,
            "network.dns.disabled": True,
            "network.trr.mode": 5,
            "network.proxy.type": 1,
            "network.proxy.allow_hijacking_localhost": True,
            "network.proxy.allow_bypass": False,
            "network.proxy.failover_direct": False,
            "network.proxy.no_proxies_on": ",".join(urlsplit(url).netloc for url in allowed),
        }
        for scheme in ("http", "ssl", "socks"):
            preferences[f"network.proxy.{scheme}"] = "127.0.0.1"
            preferences[f"network.proxy.{scheme}_port"] = refusing.getsockname()[1]
        profile.mkdir()
        (profile / "user.js").write_text(
            "".join(f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences.items())
        )
        command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                port_file = profile / "MarionetteActivePort"
                port = int(until(lambda: port_file.exists() and port_file.read_text()))
                with socket.create_connection(("127.0.0.1", port), PATIENCE_MS / 1000) as connection:
                    yield Firefox(connection.makefile("rwb"))
            finally:
                process.terminate()
