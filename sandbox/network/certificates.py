"""The certificates that the host trusts, and the authority with which it opens TLS to a secret's hosts."""

import contextlib
import datetime
import functools
import os
import re
import ssl
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from . import hosts
from .tls import note_server_name

if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_NAMED_BY_HASH = re.compile(r"[0-9a-f]{8}\.[0-9]+")  # the only files of a folder that OpenSSL reads


def trusted_by_host() -> str:
    """Gives the certificates that programs on this machine trust, as PEM. A key beside them is left out."""
    defaults = ssl.get_default_verify_paths()
    paths = [defaults.cafile, os.environ.get("REQUESTS_CA_BUNDLE"), os.environ.get("CURL_CA_BUNDLE")]
    if defaults.capath:
        with contextlib.suppress(OSError):
            names = filter(_NAMED_BY_HASH.fullmatch, sorted(os.listdir(defaults.capath)))
            paths += [os.path.join(defaults.capath, name) for name in names]
    found = [each for path in dict.fromkeys(paths) if path for each in _certificates_in(path)]
    if sys.platform == "win32":
        store = ssl.create_default_context().get_ca_certs(binary_form=True)
        found += [ssl.DER_cert_to_PEM_cert(each).strip() for each in store]
    if not found:  # as with python.org's build for macOS
        import certifi

        found = _certificates_in(certifi.where())
    return "".join(f"{each}\n" for each in dict.fromkeys(found))


@functools.lru_cache(4)
def verifying_context(trusted: str) -> ssl.SSLContext:
    """Gives the context for TLS from the host to a server."""
    context = ssl.create_default_context(cadata=trusted)
    context.keylog_filename = None  # type: ignore[assignment]  # SSLKEYLOGFILE would lay the secrets open
    context.set_alpn_protocols(["http/1.1"])
    return context


class Authority:
    """A certificate authority that only sandboxes trust. Its key exists in this object and nowhere else."""

    def __init__(self) -> None:
        from cryptography import x509
        from cryptography.hazmat.primitives.serialization import Encoding

        self._key = _new_key()
        self._name = _name(f"Sandcell's authority {os.urandom(4).hex()}")
        usage = dict.fromkeys(
            ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement"), False
        )
        may_sign = x509.KeyUsage(
            **usage,
            digital_signature=True,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        own = self._sign(self._name, self._key, x509.BasicConstraints(ca=True, path_length=0), may_sign)
        self.certificate = own.public_bytes(Encoding.PEM).decode()
        self.context_for = functools.lru_cache(256)(self._make_context)

    def _make_context(self, host: str) -> ssl.SSLContext:
        """Makes the context in which the host answers the sandbox's TLS as `host`."""
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization as forms

        names = [
            x509.IPAddress(address) if (address := hosts.address_of(each)) else x509.DNSName(each)
            for each in (hosts.LOCALHOST if host in hosts.LOCALHOST else [host])
        ]
        key = _new_key()
        password = os.urandom(32).hex().encode()
        certificate = self._sign(
            _name("Sandcell, for a secret's host"),
            key,
            x509.BasicConstraints(ca=False, path_length=None),
            x509.SubjectAlternativeName(names),
            x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]),
        )
        locked = forms.BestAvailableEncryption(password)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.num_tickets = 0
        context.sni_callback = note_server_name
        # `ssl` loads only from a file. This is the one name's key, not the authority's, and it is encrypted.
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "chain.pem")).write_bytes(
                key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, locked)
                + certificate.public_bytes(forms.Encoding.PEM)
            )
            context.load_cert_chain(path, password=password)
        return context

    def _sign(
        self, subject: "x509.Name", key: "EllipticCurvePrivateKey", *extensions: "x509.ExtensionType"
    ) -> "x509.Certificate":
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes

        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=2),  # an engine's clock may be behind
            not_valid_after=now + datetime.timedelta(days=3650),
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for each in (*extensions, *identifiers):
            builder = builder.add_extension(each, isinstance(each, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(self._key, hashes.SHA256())


def _new_key() -> "EllipticCurvePrivateKey":
    from cryptography.hazmat.primitives.asymmetric import ec

    return ec.generate_private_key(ec.SECP256R1())


def _name(text: str) -> "x509.Name":
    from cryptography import x509

    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _certificates_in(path: str) -> list[str]:
    try:
        data = Path(path).read_bytes()
    except OSError:  # OpenSSL, too, passes over a file that is not there
        return []
    return [each.decode().replace("\r", "") for each in _CERTIFICATE.findall(data)]
