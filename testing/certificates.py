"""TLS certificates for a server under test."""

import shutil
import subprocess

import pytest


def write_certificate(folder, name="server"):
    """Writes a self-signed certificate for 127.0.0.1, and returns the paths of the certificate and its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key
