"""Mutual TLS between those who hold a job's key.

Each of them derives the same private key and certificate from it, shows that certificate, and trusts no other.
"""

import hmac
import ssl
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from virtualflow_api.memory_file import memfd_create


def server_context(key: str) -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_SERVER, key)
    context.num_tickets = 0  # No session is resumed, so every connection proves the key anew.
    return context


def client_context(key: str) -> ssl.SSLContext:
    return _context(ssl.PROTOCOL_TLS_CLIENT, key)


def _context(side: int, key: str) -> ssl.SSLContext:
    private = Ed25519PrivateKey.from_private_bytes(hmac.digest(key.encode(), b"tls", "sha256"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "virtualflow-job")])
    # The dates are fixed, so that the certificate is the same everywhere and no clock matters.
    builder = x509.CertificateBuilder(name, name, private.public_key(), 1, datetime(1970, 1, 1), datetime(9999, 1, 1))
    certificate = builder.sign(private, None).public_bytes(Encoding.PEM)
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.decode())
    with open(memfd_create("certificate"), "wb", buffering=0) as file:  # `ssl` reads a key only from a path.
        file.write(certificate + private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
