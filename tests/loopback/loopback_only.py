"""Importing this makes the process refuse every host but loopback.

Setting HF_ENDPOINT is not enough: some releases of huggingface_hub send a few calls to the real Hub all the same.
"""

import ipaddress
import os
import sys

_LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_EVENTS = _LOOKUPS | _SENDS


def _is_local(host):
    host = os.fsdecode(host or "localhost")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return address.is_loopback or address.is_unspecified


def _refuse(event, arguments):
    if event in _EVENTS:
        # An address that is no tuple is a Unix socket's path, or None for a socket that is connected already.
        host = arguments[0] if event in _LOOKUPS else arguments[1][0] if isinstance(arguments[1], tuple) else None
        if not _is_local(host):
            raise PermissionError(f"Tests stay on loopback, and this one asked for {host!r}.")


# A proxy on loopback would pass requests on to any host.
for _name in [name for name in os.environ if name.lower() in ("http_proxy", "https_proxy", "all_proxy")]:
    del os.environ[_name]
sys.addaudithook(_refuse)
