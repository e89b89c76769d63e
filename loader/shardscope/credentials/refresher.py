"""The one object that the storage layer asks for keys."""

import functools
import time
from collections.abc import Callable
from typing import Any

from shardscope.credentials.aws import ORIGINS, AwsChain
from shardscope.credentials.keeper import InheritedState, Keeper
from shardscope.credentials.keys import Credentials
from shardscope.credentials.providers import FromCallable, Provider
from shardscope.credentials.settings import Refresh
from shardscope.credentials.tokens import Keys
from shardscope.errors import ConfigurationError, CredentialsError
from shardscope_telemetry.process import PerProcess, pickling_for_child

Source = Credentials | Callable[[], Credentials] | None


class Refresher:
    """Keeps keys from `source` fresh: the AWS chain (None), a callable, or one fixed `Credentials`.

    Stores other than S3 name the `provider` of their tokens instead.

    Building one does no I/O. A child process starts with the keys in hand and then looks after itself.
    """

    def __init__(
        self,
        source: Source = None,
        *,
        profile: str | None = None,
        settings: Refresh | None = None,
        provider: Provider | None = None,
    ) -> None:
        self.check(source, profile, settings)
        self._arguments = (source, profile, settings, provider)
        self._fixed = source if isinstance(source, Credentials) else None
        provider = provider or (FromCallable(source) if callable(source) else AwsChain(profile))
        self._state = InheritedState(provider, settings or Refresh())
        self._keeper = PerProcess(functools.partial(Keeper, self._state))
        if self._fixed:
            self._fixed.hide()

    @staticmethod
    def check(source: object, profile: object, settings: object) -> None:
        # Types, not values: what was passed by mistake is likely to be a secret.
        if not (source is None or isinstance(source, Credentials) or callable(source)):
            raise ConfigurationError(
                "credentials must be a shardscope.Credentials or a callable that returns one, "
                f"not {type(source).__name__}."
            )
        if profile is not None and not (isinstance(profile, str) and profile):
            raise ConfigurationError(f"profile must be the name of an AWS profile, not {profile!r}.")
        if profile is not None and source is not None:
            raise ConfigurationError(
                "Pass credentials= or profile=, not both: each says where keys come from."
            )
        if not (settings is None or isinstance(settings, Refresh)):
            raise ConfigurationError(f"refresh must be a shardscope.Refresh, not {settings!r}.")

    def current(self, cancelled: Callable[[], bool] = lambda: False) -> Keys:
        """Keys to sign with. Blocks only while there are no usable ones, and until `cancelled()`."""
        if self._fixed is None:
            return self._keeper.get().current(cancelled)
        if self._fixed.expires_at and (late := time.time() - self._fixed.expires_at.timestamp()) >= 0:
            raise CredentialsError(
                f"The keys given as credentials= expired {late:.0f} s ago. "
                "Pass a callable that returns Credentials, and they are replaced in time."
            )
        return self._fixed

    def outage(self, seconds: float) -> str | None:
        """Wait for keys. If their issuer has been unavailable for this long, say so instead."""
        return None if self._fixed else self._keeper.get().outage(seconds)

    def is_stranded(self) -> bool:
        """Whether there are no usable keys, and the last attempt to get some failed."""
        return self._fixed is None and self._keeper.get().is_stranded()

    def rejected(self, keys: Keys, expired: bool) -> bool:
        """The store refused `keys`. Returns whether to try again, with what `current()` gives next."""
        return self._fixed is None and self._keeper.get().rejected(keys, expired)

    def origin(self) -> str:
        """Where the keys in hand are from, for an error that says that they were refused."""
        if self._fixed:
            return "They were given as credentials=, which takes a callable for keys that expire."
        issuer = self._state.issuer
        return ORIGINS.get(
            issuer, f"Asking again ({issuer}) gave none that it accepts: look at what issues them."
        )

    def accepted(self, keys: Keys) -> None:
        """The store took `keys`. This is what tells keys that were revoked from keys that never worked."""
        if self._fixed is None:
            self._keeper.get().accepted(keys)

    def __getstate__(self) -> tuple[Any, ...]:
        return *self._arguments, self._state.held if pickling_for_child() else None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        source, profile, settings, provider, held = state
        Refresher.__init__(self, source, profile=profile, settings=settings, provider=provider)
        self._state.held = held

    def __repr__(self) -> str:
        return f"Refresher({'fixed keys' if self._fixed else self._state.provider.name})"
