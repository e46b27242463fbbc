"""The suite's guard. These probes send nothing even without it: they forbid name look-ups, or only raise the event."""

import os

import pytest

from checks import python

PROBES = """
import socket, sys
refused = 0
for probe in (
    lambda: socket.getaddrinfo("hub.invalid", 443, flags=socket.AI_NUMERICHOST),
    lambda: socket.getaddrinfo("192.0.2.1", 443, flags=socket.AI_NUMERICHOST),
    lambda: sys.audit("socket.connect", None, ("192.0.2.1", 443)),
    lambda: sys.audit("socket.sendto", None, ("2001:db8::1", 53, 0, 0)),
):
    try:
        probe()
    except PermissionError as error:
        refused += "stay on loopback" in str(error)
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(("localhost", server.getsockname()[1])).close()
print(refused)
"""


def test_this_process_refuses_other_hosts(capsys):
    exec(PROBES, {})
    assert capsys.readouterr().out == "4\n"


@pytest.mark.parametrize("depth", [1, 2])
def test_children_refuse_other_hosts(depth):
    nested = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)"
    assert (python(PROBES) if depth == 1 else python(nested, PROBES)) == "4\n"


def test_children_lose_their_proxy():
    env = os.environ | {"HTTPS_PROXY": "http://127.0.0.1:1"}
    assert python("import os; print(os.environ.get('HTTPS_PROXY'))", env=env) == "None\n"
