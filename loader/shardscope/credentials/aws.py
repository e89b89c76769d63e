"""The AWS chain, as botocore resolves it, but on our schedule and with its failures in the open.

Each attempt builds a new session and takes the first keys that it finds. So files are read again, and
botocore's own refreshing, which runs inline and swallows errors, never comes into play.
"""

import os
import re
from typing import Any, NoReturn

from shardscope.credentials.command import CommandProvider
from shardscope.credentials.failures import kind_of_status
from shardscope.credentials.keys import Credentials
from shardscope.credentials.providers import Files, Issued
from shardscope.errors import ConfigurationError, CredentialsError, UnavailableError
from shardscope_telemetry.redact import remember_secret

_IN_FILES = ("shared-credentials-file", "config-file")
_WRITTEN_DOWN = ("env", "boto-config", "ec2-credentials-file", *_IN_FILES)
_INSTANCE = "iam-role"
ORIGINS = {
    "env": "They are from AWS_ACCESS_KEY_ID and its like, which nothing can renew, and which hide any "
    "profile or role of this machine: unset them to use that.",
    **dict.fromkeys(_IN_FILES, "They are from a profile in ~/.aws, which is read again when it changes."),
}
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN")
_NONE_FOUND = (
    "no AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, run `aws configure` or "
    "`aws sso login`, or pass credentials= or profile=. To read a public bucket, pass anonymous=True"
)


class AwsChain:
    def __init__(self, profile: str | None) -> None:
        self._profile = profile
        self.name = "aws"

    def fetch(self, timeout: float, previous: Issued | None) -> Issued:
        from botocore import exceptions  # here, since botocore is slow to import

        for variable in _SECRET_VARIABLES:
            remember_secret(os.environ.get(variable))
        try:
            return self._walk(timeout, previous)
        except exceptions.CredentialRetrievalError as error:
            raise _container_failure(error) from None
        except (
            exceptions.ProfileNotFound,
            exceptions.ConfigParseError,
            exceptions.InvalidConfigError,
            exceptions.InfiniteLoopConfigError,
            exceptions.ParamValidationError,
            ConfigurationError,
        ) as error:
            # Settings that have worked are no mistake: a file may be halfway through being rewritten.
            raise (CredentialsError if previous else ConfigurationError)(str(error)) from None

    def _walk(self, timeout: float, previous: Issued | None) -> Issued:
        session = _session(self._profile, timeout)
        paths = (session.get_config_variable(name) for name in ("credentials_file", "config_file"))
        files = Files(tuple(os.path.expanduser(os.path.expandvars(path)) for path in paths)).now()
        providers, metadata = _providers(session, timeout)
        for provider in providers:
            name = provider.METHOD
            try:
                found = provider.load()
                keys = found and _keys_in(found)
            except Exception:
                self.name = name
                metadata.raise_if_unavailable()  # it may be where an assumed role gets its own keys
                raise
            if keys:
                watched = files if name in _IN_FILES else Files()
                return Issued(keys, name, name in _WRITTEN_DOWN, watched, name == _INSTANCE)
            # Going further down the chain would quietly turn the job into someone else.
            if previous and name == previous.provider:
                metadata.raise_if_unavailable(expected=name == _INSTANCE)
                raise CredentialsError("it no longer has any keys")
        metadata.raise_if_unavailable()
        raise CredentialsError(_NONE_FOUND)


def _session(profile: str | None, timeout: float) -> Any:
    import botocore.config

    from shardscope.credentials.botocore_session import new_session

    session = new_session(profile)
    session.set_default_client_config(
        botocore.config.Config(
            connect_timeout=timeout, read_timeout=timeout, retries={"total_max_attempts": 1}
        )
    )
    return session


def _providers(session: Any, timeout: float) -> "tuple[list[Any], _MetadataWatch]":
    """botocore's providers in its order. Its private attributes are set here and nowhere else."""
    import botocore.credentials

    resolver = botocore.credentials.create_credential_resolver(
        session, region_name=session.get_config_variable("region")
    )

    def with_timeouts(providers: list[Any], profile: str) -> list[Any]:
        command = CommandProvider(session.full_config["profiles"].get(profile, {}), timeout)
        return [command if each.METHOD == command.METHOD else each for each in providers]

    role = resolver.get_provider("assume-role")
    role._prompter = _refuse_to_prompt
    source_providers = role._profile_provider_builder.providers
    role._profile_provider_builder.providers = lambda profile_name, **options: with_timeouts(
        source_providers(profile_name, **options), profile_name
    )

    container = resolver.get_provider("container-role")._fetcher
    container.RETRY_ATTEMPTS, container.SLEEP_TIME = 1, 0  # every attempt is ours, and is seen

    fetcher = resolver.get_provider(_INSTANCE)._role_fetcher
    fetcher._evaluate_expiration = lambda keys: None  # some versions make up a later expiry
    fetcher._session = metadata = _MetadataWatch(fetcher._session)
    return with_timeouts(resolver.providers, session.get_config_variable("profile") or "default"), metadata


def _keys_in(found: Any) -> Credentials:
    # The public getter would fetch a second time whenever keys have under 15 minutes left.
    frozen = getattr(found, "_frozen_credentials", None) or found.get_frozen_credentials()
    expires_at = getattr(found, "_expiry_time", None)
    return Credentials(frozen.access_key, frozen.secret_key, frozen.token, expires_at)


def _refuse_to_prompt(prompt: str) -> NoReturn:
    raise CredentialsError(
        "the profile has an mfa_serial, and a background refresh cannot ask for a code. Use a profile with "
        "`credential_process = aws configure export-credentials --profile NAME`, after signing in to NAME"
    )


def _container_failure(error: Any) -> Exception:
    """botocore keeps only the text of what the container's endpoint did."""
    text = str(error)
    if status := re.search(r"non 200 response \(?(\d{3})", text):
        kind = UnavailableError if kind_of_status(int(status[1])) == "unavailable" else CredentialsError
        return kind(f"the container's credentials endpoint answered {status[1]}")
    return UnavailableError(text) if "container metadata" in text else CredentialsError(text)


class _MetadataWatch:
    """Sees what the instance metadata service answers: botocore takes a busy one for an absent one."""

    def __init__(self, http: Any) -> None:
        self._http = http
        self._is_there = False
        self._trouble: str | None = None

    def send(self, request: Any) -> Any:
        from botocore.utils import get_environ_proxies

        try:
            response = self._http.send(request)
        except Exception as error:
            self._trouble = f"did not answer ({type(error).__name__})"
            raise
        status = response.status_code
        # A laptop's proxy answers 503 for an address that it cannot reach.
        self._is_there |= status == 200 or not get_environ_proxies(request.url)
        if kind_of_status(status) == "unavailable":
            self._trouble = f"answered {status}"
        elif status != 401:  # a 401 only means that the request for a session token failed before it
            self._trouble = None
        return response

    def raise_if_unavailable(self, expected: bool = False) -> None:
        if self._trouble and (self._is_there or expected):
            raise UnavailableError(f"the instance metadata service {self._trouble}") from None
