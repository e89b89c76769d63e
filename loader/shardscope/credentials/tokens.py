"""What lets a request into a store other than S3."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from shardscope.credentials.keys import Credentials
from shardscope.errors import ConfigurationError
from shardscope_telemetry.redact import remember_secret


@dataclass(frozen=True, repr=False)
class Token:
    secret: str  # empty if there is none, and the store may not need one
    expires_at: datetime | None = None
    kind: Literal["bearer", "sas", "account key"] = "bearer"
    project: str | None = None  # that Google bills for a requester-pays bucket

    def __post_init__(self) -> None:
        self.hide()
        if not (self.secret.isascii() and self.secret.isprintable()):
            raise ConfigurationError("The token holds a line break or a character that no header can carry.")

    def hide(self) -> None:
        """Keep it out of this process's telemetry and error messages."""
        remember_secret(self.secret)

    def signs_like(self, other: object) -> bool:
        return isinstance(other, Token) and other.secret == self.secret

    def __repr__(self) -> str:
        return f"Token(<hidden>, expires_at={self.expires_at and self.expires_at.isoformat()})"


Keys = Credentials | Token


def bearer(token: Token | None) -> dict[str, str]:
    """The header that presents a token."""
    return {"Authorization": f"Bearer {token.secret}"} if token and token.secret else {}
