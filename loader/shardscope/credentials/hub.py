"""The Hugging Face token, from where huggingface_hub keeps it."""

import contextlib
import os
from pathlib import Path

from shardscope.credentials.providers import Files, Issued
from shardscope.credentials.tokens import Token
from shardscope.errors import CredentialsError


class HubToken:
    name = "huggingface"

    def fetch(self, timeout: float, previous: Issued | None) -> Issued:
        variable = os.environ.get
        if secret := (variable("HF_TOKEN") or variable("HUGGING_FACE_HUB_TOKEN") or "").strip():
            return Issued(Token(secret), self.name, lasting=True)
        home = variable("HF_HOME") or os.path.join(variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
        path = os.path.expandvars(os.path.expanduser(variable("HF_TOKEN_PATH") or f"{home}/token"))
        files = Files((path,)).now()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # public repositories need none
            secret = Path(path).read_text("utf-8-sig").strip()
        if not secret and previous and not previous.keys.signs_like(Token("")):
            # It may be half written, and without the token a private repository would seem to be gone.
            raise CredentialsError(f"{path} no longer holds a token")
        return Issued(Token(secret), self.name, lasting=True, files=files)
