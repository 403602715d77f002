"""HTTPS, from a given certificate or from the documented reverse proxy."""

import json
import re
import socket
import ssl
import subprocess
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from unittest import mock

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat

from mcpyard.transport.http.listener import origin_of
from mcpyard.transport.http.tls import Certificate
from mcpyard.wire.errors import ConfigError
from tests.access.conftest import ECHO, LISTEN, hub_in
from tests.support import peers
from tests.support.programs import AUTH, KITCHEN, MCPYARD, PATIENCE, ROOT, Served, mcpyard
from tests.support.tokens import bearer, new_token, revoke
from tests.support.wire import Http, initialize, stateless, text_of, tool

NAME = "hub.example.com"


def certify(folder, *more_names, password=None):
    """Writes cert.pem and key.pem, and returns the certificate."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={NAME}")
    names = x509.SubjectAlternativeName([x509.DNSName(NAME), *more_names])
    day = timedelta(days=1)
    draft = x509.CertificateBuilder(
        subject, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    pem = draft.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    locked = password and serialization.BestAvailableEncryption(password)
    secret = key.private_bytes(
        Encoding.PEM, PrivateFormat.PKCS8, locked or serialization.NoEncryption()
    )
    (folder / "cert.pem").write_bytes(pem)
    (folder / "key.pem").write_bytes(secret)
    return pem.decode()


class Https(Http):
    """Reaches NAME on loopback, and trusts only the given certificate."""

    def __init__(self, port, certificate, headers=AUTH):
        super().__init__(f"https://{NAME}:{port}/mcp", headers)
        self._context = ssl.create_default_context(cadata=certificate)

    def start(self, *request):
        with mock.patch("http.client.HTTPConnection.connect", self._connector()):
            return super().start(*request)

    def _connector(self):
        def connect(connection):
            plain = socket.create_connection(("127.0.0.1", self.url.port), PATIENCE)
            connection.sock = self._context.wrap_socket(plain, server_hostname=NAME)

        return connect


@pytest.mark.slow
def test_a_hub_serves_tls_takes_up_a_renewal_and_still_answers_local_commands(tmp_path, cleanup):
    first = certify(tmp_path)
    hub = hub_in(tmp_path, "--tls-cert", "cert.pem", "--tls-key", "key.pem")
    cleanup.callback(hub.__exit__)
    port = int(hub.wait_for(rf"serving at https://{NAME}:(\d+)/mcp")[1])

    with Https(port, first) as https:
        assert text_of(https.ask(ECHO)) == "hi"
        listen = https.post(LISTEN)
        (tmp_path / "key.pem").write_text("half written")
        assert text_of(https.ask(ECHO)) == "hi"
        with Https(port, certify(tmp_path)) as renewed:
            assert text_of(renewed.ask(ECHO)) == "hi"
        with Http(f"http://127.0.0.1:{port}/mcp") as plain, pytest.raises(ConnectionError):
            plain.post(ECHO)

        env = {"MCPYARD_HOME": str(tmp_path / "home"), "MCPYARD_TOKEN": AUTH["Authorization"][7:]}
        assert mcpyard("call", "k__echo", "text=local", env=env).stdout == "local\n"
        assert json.loads(mcpyard("status", "--json", env=env).stdout)["url"] == https.url.geturl()
        assert mcpyard("stop", env=env).returncode == 0
        assert "result" in listen.json()


def test_run_serves_tls_from_one_file_as_windows_would_save_it(tmp_path, cleanup):
    certificate = certify(tmp_path, x509.IPAddress(ip_address("127.0.0.1")))
    both = certificate + (tmp_path / "key.pem").read_text()
    (tmp_path / "both.pem").write_text(both, "utf-8-sig", newline="\r\n")
    served = Served([*MCPYARD, "run", KITCHEN, "--port", 0, "--tls-cert", tmp_path / "both.pem"])
    cleanup.callback(served.stop)
    with Https(int(served.wait_for(r"https://127.0.0.1:(\d+)/mcp")[1]), certificate, {}) as https:
        assert text_of(https.ask(stateless("tools/call", tool("echo", text="hi")))) == "hi"


def test_an_address_is_announced_if_the_certificate_names_it(tmp_path):
    certify(tmp_path, *(x509.IPAddress(ip_address(own)) for own in ("127.0.0.1", "::1")))
    certificate = Certificate(tmp_path / "cert.pem", tmp_path / "key.pem")
    for bound, host in [("127.0.0.1", "127.0.0.1"), ("::1", "[::1]"), ("::", NAME), ("::2", NAME)]:
        listening = mock.Mock(**{"getsockname.return_value": (bound, 7337)})
        assert origin_of(listening, certificate) == f"https://{host}:7337"


def test_files_that_will_not_do_are_explained(tmp_path):
    for name, password in [("one", None), ("two", None), ("locked", b"secret")]:
        (tmp_path / name).mkdir()
        certify(tmp_path / name, password=password)
    for chain, key, fault in [
        ("one/cert.pem", "one/absent.pem", "absent.pem cannot be read: No such file"),
        ("one/cert.pem", "two/key.pem", "is not that of the certificate"),
        ("one/cert.pem", "one/cert.pem", "its private key, both as PEM"),
        ("one/key.pem", "one/cert.pem", "must hold a certificate"),
        ("locked/cert.pem", "locked/key.pem", "has a password"),
    ]:
        with pytest.raises(ConfigError, match=fault):
            Certificate(tmp_path / chain, tmp_path / key)


def test_the_documented_nginx_configuration(tmp_path, cleanup):
    nginx = peers.system_program("nginx")
    certificate = certify(tmp_path)
    hub = cleanup.enter_context(hub_in(tmp_path, "--allow-host", NAME))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    site = re.search(r"```nginx\n(.*?)```", (ROOT / "docs" / "access.md").read_text(), re.S)[1]
    for documented, ours in [
        ("443", f"127.0.0.1:{port}"),
        ("7337", hub.port),
        ("/etc/ssl/hub", tmp_path),
    ]:
        site = site.replace(documented, str(ours))
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}"
        f"http {{ access_log off; {folders} {site} }}"
    )
    proxy = subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
    cleanup.callback(proxy.wait)
    cleanup.callback(proxy.terminate)
    while proxy.poll() is None and not (tmp_path / "nginx.pid").exists():
        time.sleep(0.01)

    with Https(port, certificate, bearer(new_token(hub, "ana", bundles=["office"]))) as https:
        text = "x" * 3_000_000
        same_site = {"Origin": f"https://{NAME}:{port}"}
        assert (
            text_of(https.ask(stateless("tools/call", tool("k__echo", text=text)), same_site))
            == text
        )
        listen, legacy = https.post(LISTEN), https.send("GET", path="/sse")
        assert "acknowledged" in listen.next()["method"]
        assert https.send("POST", initialize("2024-11-05"), path=legacy.next_data()).status == 202
        assert "result" in legacy.next()
        revoke(hub, "ana")
        assert listen.next() is legacy.next() is None
        assert https.post(ECHO).status == 401
