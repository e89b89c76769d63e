"""Access to Azure: an account key or a SAS from the usual variables, or a token from azure-identity."""

import os
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qs

from shardscope.credentials.failures import kind_of_status
from shardscope.credentials.keys import parse_expiry
from shardscope.credentials.providers import Issued
from shardscope.credentials.tokens import Token
from shardscope.errors import ConfigurationError, CredentialsError

_SCOPE = "https://storage.azure.com/.default"
# What `UseDevelopmentStorage=true` stands for. Microsoft publishes this key, and only emulators take it.
_EMULATOR = {
    "accountname": "devstoreaccount1",
    "accountkey": "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==",
    "blobendpoint": "http://127.0.0.1:10000/devstoreaccount1",
}
# The parts of a connection string, and the variables that give each by itself.
_VARIABLES = {
    "accountname": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
    "accountkey": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
    "sharedaccesssignature": ("AZURE_STORAGE_SAS_TOKEN",),
    "blobendpoint": ("AZURE_STORAGE_SERVICE_ENDPOINT",),
}
_WAYS_IN = (
    "Run `az login`, or set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_SAS_TOKEN or "
    "AZURE_STORAGE_ACCOUNT_KEY. A public container needs anonymous=True"
)


def settings() -> dict[str, str]:
    """The connection string's parts by their names in lower case, or the same from single variables."""
    text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").strip()
    if not text:
        return {
            part: value
            for part, names in _VARIABLES.items()
            for name in reversed(names)
            if (value := os.environ.get(name, "").strip())
        }
    pairs = (part.partition("=") for part in text.split(";"))
    parts = {name.strip().lower(): value.strip() for name, _, value in pairs if value.strip()}
    if parts.get("usedevelopmentstorage", "").lower() == "true":
        return _EMULATOR
    if not parts.keys() & {"accountname", "blobendpoint"}:
        raise ConfigurationError(
            "AZURE_STORAGE_CONNECTION_STRING has neither AccountName= nor BlobEndpoint=. "
            "Put it in quotes, since a shell ends it at the first semicolon."
        )
    return parts


def written_secret() -> Token | None:
    found = settings()
    if key := found.get("accountkey"):
        return Token(key, kind="account key")
    if sas := found.get("sharedaccesssignature", "").removeprefix("?"):
        return Token(sas, parse_expiry(parse_qs(sas).get("se", [""])[0]), "sas")
    return None


class AzureVariables:
    name = "azure-variables"

    def fetch(self, timeout: float, previous: Issued | None) -> Issued:
        token = written_secret()
        if token is None:
            raise CredentialsError("they no longer hold an account key or a SAS")
        return Issued(token, self.name, lasting=True)


class AzureChain:
    name = "azure"

    def fetch(self, timeout: float, previous: Issued | None) -> Issued:
        try:
            from azure.core.exceptions import AzureError, ServiceRequestError, ServiceResponseError
            from azure.identity import CredentialUnavailableError, DefaultAzureCredential
        except ImportError:
            raise ConfigurationError(
                "Without an account key, a SAS or anonymous=True, Azure needs azure-identity: "
                "pip install 'shardscope[azure]'"
            ) from None

        statuses: list[int] = []
        # A new chain each time, since an old one would answer from its cache and hide a failing issuer.
        chain = DefaultAzureCredential(
            retry_total=0, raw_response_hook=lambda reply: statuses.append(reply.http_response.status_code)
        )
        # Going further down the chain would quietly turn the job into someone else.
        links = [_Link(each) for each in chain.credentials]
        links = [link for link in links if previous is None or link.name == previous.provider]
        with chain:
            everything, chain.credentials = chain.credentials, tuple(links)
            try:
                token = chain.get_token(_SCOPE)
            except AzureError:
                error = next((link.error for link in reversed(links) if link.error), None)
                cause = getattr(error, "__cause__", None) or error
                is_absent = error is None or isinstance(error, CredentialUnavailableError)
                is_down = isinstance(cause, ServiceRequestError | ServiceResponseError) or is_absent
                if statuses and kind_of_status(statuses[-1]) == "unavailable":
                    raise ConnectionError(f"HTTP {statuses[-1]}") from None
                if is_absent and previous is None:
                    raise CredentialsError(f"azure-identity found none. {_WAYS_IN}") from None
                raise (ConnectionError if is_down else CredentialsError)(str(error)) from None
            finally:
                chain.credentials = everything  # so that all are closed
        name = next(link.name for link in links if link.error is None)
        return Issued(Token(token.token, datetime.fromtimestamp(token.expires_on, UTC)), name)


class _Link:
    """One credential of the chain, which would otherwise tell neither who answered nor how one failed."""

    def __init__(self, credential: Any) -> None:
        self.name = f"azure-{type(credential).__name__.removesuffix('Credential').lower()}"
        self.error: Exception | None = None
        self._credential = credential

    def get_token(self, *scopes: str, **options: Any) -> Any:
        try:
            return self._credential.get_token(*scopes, **options)
        except Exception as error:
            self.error = error
            raise
