"""The `user:password@` of a URL."""

import re
from urllib.parse import quote, unquote, urlsplit

from shardscope.errors import ConfigurationError
from shardscope_telemetry.redact import has_unescaped_password, public_url

_LOGIN = re.compile(r"([^/]*//)([^/?#]*)@")


def check(url: str, what: str) -> None:
    """Refuse a URL whose password a parser would take for a host, and so look up, connect to and show."""
    if has_unescaped_password(url):
        raise ConfigurationError(
            f"{what} {public_url(url)} seems to have a password with /, ? or # in it, which is not shown. "
            "Write them as %2F, %3F and %23. If its @ is part of the path instead, write that as %40."
        )


def escaped(url: str) -> str:
    """The same login, with no character that could be taken for the end of it, a pattern or a space."""
    match = _LOGIN.match(url)
    return f"{match[1]}{quote(match[2], safe='%:')}@{url[match.end() :]}" if match else url


def removed(url: str) -> str:
    match = _LOGIN.match(url)
    return match[1] + url[match.end() :] if match else url


def user_and_password(url: str) -> str | None:
    """As basic authentication takes them."""
    parts = urlsplit(escaped(url))
    return f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
