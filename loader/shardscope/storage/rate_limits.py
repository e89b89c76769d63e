"""How long a refusal's headers ask us to wait."""

import email.utils
import re
import time
from collections.abc import Mapping

_SECONDS = re.compile(r"\d{1,12}(\.\d+)?")
# The drafts of the RateLimit header have `"name";r=0;t=30` for each quota, or `remaining=0, reset=30`.
_NEXT_QUOTA = re.compile(r',(?=\s*(?:"|[\w-]+\s*;))')
_REMAINING = re.compile(r"\b(?:r|remaining)=(\d{1,12})")
_RESET = re.compile(r"\b(?:t|reset)=(\d{1,12})")
_LONGEST_INTERVAL = 10**9  # more seconds than this are a Unix time


def seconds_to_wait(status: int, headers: Mapping[str, str]) -> float:
    """0 if they do not say."""
    headers = {name.lower(): value.strip() for name, value in headers.items()}
    now = _unix_time(headers.get("date", "")) or time.time()  # the server's clock, as ours may differ
    after = headers.get("retry-after", "")
    if _SECONDS.fullmatch(after):
        return float(after)
    if moment := _unix_time(after):
        return max(moment - now, 0.0)

    quotas = _NEXT_QUOTA.split(headers.get("ratelimit", ""))
    for name in ("ratelimit", "x-ratelimit"):
        quotas.append(f"r={headers.get(f'{name}-remaining')};t={headers.get(f'{name}-reset')}")
    waits = [0.0]
    for quota in quotas:
        remaining, reset = _REMAINING.search(quota), _RESET.search(quota)
        # A server also tells of quotas that are not used up, and with failures that have other causes.
        if reset and (int(remaining[1]) == 0 if remaining else status == 429):
            seconds = float(reset[1])
            waits.append(seconds - now if seconds > _LONGEST_INTERVAL else seconds)
    return max(waits)


def _unix_time(text: str) -> float | None:
    try:
        parsed = email.utils.parsedate_tz(text)
        return email.utils.mktime_tz(parsed) if parsed else None
    except (ValueError, OverflowError):
        return None
