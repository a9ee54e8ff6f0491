"""nginx in front of the SuperLink.

The SuperLink serves nodes and submitted runs on one port, and a run is code that every node
executes. So it stays on loopback, and the sites reach only the routes below.
"""

import ipaddress
import os
import shutil
from pathlib import Path

from fedsim.deploy.flower_internals import NODE_ROUTES
from fedsim.deploy.keys import LOOPBACK
from fedsim.errors import InputError

CONFIGURATION = "nginx.conf"

_TEMPLATE = """\
# Passes the nodes' routes to the SuperLink, and nothing else. Paths are relative to this folder.
daemon off;
pid nginx.pid;
error_log stderr warn;
events {{ worker_connections 4096; }}

http {{
    access_log off;
    server_tokens off;
    client_max_body_size 16m;  # Flower sends a model in pieces of 5 MiB

    # Nothing that passes is written to disk.
    proxy_http_version 1.1;
    proxy_request_buffering off;
    proxy_buffering off;
{temporary}

    proxy_set_header Connection "";
    proxy_ssl_protocols TLSv1.2 TLSv1.3;
    upstream superlink {{
        server {loopback}:{control_port} max_fails=0;
        keepalive 32;
        keepalive_timeout 3s;  # less than the SuperLink's own
    }}

    server {{
{listen}
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_certificate server.crt;
        ssl_certificate_key server.key;

{routes}
        location / {{ return 403; }}
    }}
}}
"""


def configuration(hosts: list[str], port: int, control_port: int) -> str:
    # Each route is matched whole and passed on by its own name, so no other path can follow it.
    routes = [f"location = {r} {{ proxy_pass https://superlink{r}; }}" for r in NODE_ROUTES]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    return _TEMPLATE.format(
        temporary="\n".join(f"    {kind}_temp_path logs/nginx;" for kind in kinds),
        loopback=LOOPBACK,
        control_port=control_port,
        listen="\n".join(f"        listen {each}:{port} ssl;" for each in _interfaces(hosts)),
        routes="\n".join(f"        {route}" for route in routes),
    )


def _interfaces(hosts: list[str]) -> list[str]:
    """Loopback if the sites are all on this machine. Else every one: a host may be a NAT's."""
    addresses = [_address(host) for host in hosts]
    if all(address.is_loopback for address in addresses):
        return sorted({f"[{each}]" if each.version == 6 else str(each) for each in addresses})
    return ["0.0.0.0", *["[::]"] * any(address.version == 6 for address in addresses)]


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return ipaddress.ip_address(LOOPBACK if host.lower() == "localhost" else "0.0.0.0")


def command(folder: Path) -> list[str]:
    nginx = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if nginx is None:
        raise InputError(
            "nginx is not installed, and without it whoever reached the server could run code at "
            "every site. Install it, as with: apt-get install nginx"
        )
    return [nginx, "-e", "stderr", "-p", f"{folder}/", "-c", CONFIGURATION]
