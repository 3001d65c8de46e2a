"""A link's settings, from keywords as redis-py spells them."""

import ssl
from pathlib import Path
from typing import Any

from . import _native

_AS_THEY_ARE = {
    "source",
    "valkey_memlock",
    "side_address",
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_server_name",
}

# A client treats "optional" as "required", since a server always shows a certificate.
_CHECKS_AUTHORITY = {
    None: False,
    "none": False,
    ssl.CERT_NONE: False,
    "optional": True,
    ssl.CERT_OPTIONAL: True,
    "required": True,
    ssl.CERT_REQUIRED: True,
}


def take_settings(url: str, options: dict[str, Any]) -> _native.Settings:
    """Removes a link's settings from `options`."""
    ours: dict[str, Any] = {"authorities": _take_authorities(options)}
    for name in list(options):
        if name in _AS_THEY_ARE:
            ours[name] = options.pop(name)
        elif name in ("ring_size", "tos"):
            ours[name] = None if (value := options.pop(name)) is None else int(value)
        elif name == "ssl_cert_reqs":
            if (value := options.pop(name)) not in _CHECKS_AUTHORITY:
                raise ValueError('ssl_cert_reqs must be "required" or "none"')
            ours["checks_authority"] = _CHECKS_AUTHORITY[value]
        elif name == "ssl_check_hostname":
            ours["checks_name"] = bool(options.pop(name))
        elif name == "ssl_min_version":
            ours["needs_tls13"] = int(options.pop(name) or 0) in (
                ssl.TLSVersion.TLSv1_3,
                ssl.TLSVersion.MAXIMUM_SUPPORTED,
            )
        elif name == "ssl":
            if options.pop(name) and not _is_encrypted(url):
                raise ValueError(
                    "the URL's scheme turns TLS on. Start it with rediss:// or rdma+tls://"
                )
        elif name.startswith("ssl_") and options.pop(name):
            cure = (
                "Remove the key's passphrase with `openssl pkey -in OLD -out NEW`"
                if name == "ssl_password"
                else "Leave it out"
            )
            raise ValueError(
                f"{name} is not supported, since rdmux does not use OpenSSL. {cure}"
            )
    if not _is_encrypted(url):
        # Programs pass these whatever the URL. With no certificate, they say nothing of wanting TLS.
        for name in ["checks_authority", "checks_name", "needs_tls13"]:
            ours.pop(name, None)
    return _native.Settings(**ours)


def _is_encrypted(url: str) -> bool:
    scheme = url.strip().partition("://")[0].lower()
    return scheme in ("rediss", "valkeys") or scheme.endswith("tls")


def _take_authorities(options: dict[str, Any]) -> str | None:
    texts = []
    if data := options.pop("ssl_ca_data", None):
        texts.append(data if isinstance(data, str) else ssl.DER_cert_to_PEM_cert(data))
    if folder := options.pop("ssl_ca_path", None):
        # OpenSSL reads only the files that are named by a hash.
        if not (files := sorted(Path(folder).glob("????????.[0-9]*"))):
            raise ValueError(
                f"ssl_ca_path has no certificates. Run `openssl rehash {folder}`"
            )
        texts += [file.read_text(errors="replace") for file in files if file.exists()]
    return "\n".join(texts) or None
