"""Requests that fail or are refused, and keys that do not come."""

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain.remarks.case import Case, Remark, Remarks, advise, explains, names
from shardscope_telemetry.explain.remarks.reads import SMALL_OBJECT_BYTES, read_ahead_of
from shardscope_telemetry.explain.words import counted
from shardscope_telemetry.findings import Finding
from shardscope_telemetry.ledger import by_label

_AFTER_FAILED_REFRESHES = {
    "unavailable": "a healthier issuer of the keys",
    "rejected": "a login that the keys' issuer accepts, since the token or role in use may have lapsed",
}


def retries(case: Case) -> Remarks:
    ledger, ending = case.view.ledger, case.facts.ending
    silent = {"the connection went silent": ledger.total(metrics.RECONNECTS, reason="stalled")}
    reasons = (silent | by_label(ledger, metrics.RETRIES, "reason")).items()
    if counts := ", ".join(f"{reason}: {count:,.0f}" for reason, count in reasons if count):
        yield names(f"Of {ledger.total(metrics.ATTEMPTS):,.0f} requests, these were made again: {counts}.")
    yield _latest(case.facts.first("failure"))
    if case.cause == "retries":
        change = "a store, proxy or network that fails fewer requests: the log has the cause of each retry"
        yield advise(change, case.if_cured())
        return
    if case.activity == "body":
        yield explains(
            "The store answers, but the data of its replies does not come, on any object.",
            "a look at the path to the store: a firewall, proxy or tunnel that drops large packets (MTU)",
        )
    yield advise("shardscope doctor on this machine, to tell the store's fault from the network's")
    if case.is_ours and ending and ending.cause == "outage":
        yield advise(f"a longer Retry.outage_seconds than {case.setup.outage_seconds:g}, to ride it out")


def throttling(case: Case) -> Remarks:
    setup, total = case.setup, case.view.ledger.total
    if refused := total(metrics.RETRIES, reason="throttled"):
        yield names(f"The store throttled {refused:,.0f} of {total(metrics.ATTEMPTS):,.0f} requests.")
    yield _latest(case.facts.first("failure"))
    if setup.connections > 1:
        fewer = read_ahead_of(setup._replace(connections=max(setup.connections // 4, 1)))
        yield advise(f"fewer connections than the {setup.connections} that each worker has: {fewer}")
    if 0 < setup.object_bytes < SMALL_OBJECT_BYTES:
        yield advise(
            "fewer and larger objects, by shardscope pack or rewrite: each now takes its own request"
        )
    change = "fewer requests from all the jobs that share the store, or a higher limit from whoever runs it"
    yield advise(change, case.if_cured())


def keys(case: Case) -> Remarks:
    facts, total = case.facts, case.view.ledger.total
    yield _latest(facts.first("key_failure") or facts.first("failure"))
    if (asked := total(metrics.CREDENTIAL_REFRESHES)) > 1:
        yield Remark(f"Keys were asked for {asked:,.0f} times.")
    failed = {each: total(metrics.CREDENTIAL_REFRESHES, outcome=each) for each in _AFTER_FAILED_REFRESHES}
    if any(failed.values()):
        change = _AFTER_FAILED_REFRESHES[max(failed, key=failed.__getitem__)]
        yield advise(f"{change}: the log has each failed refresh and its cause", case.if_cured())
        return
    if facts.ending and facts.ending.cause == "credentials":
        if batches := case.whole.total(metrics.BATCHES):
            yield names(f"It had read {batches:,.0f} batches before it was refused.")
        return  # the error says the rest
    # Keys are replaced ahead of their expiry, so unless that has failed, a refusal comes before it.
    if refused := case.whole.total(metrics.RETRIES, reason="auth"):
        yield explains(
            f"The store refused the keys of {counted(refused, 'request')} before any stated expiry.",
            "a true expiry for the keys: check expires_at, this machine's clock, and what revokes them",
        )
    yield advise("a quicker issuer of the keys", case.if_cured())


def _latest(failure: Finding | None) -> Remark:
    return Remark(f"The latest failure: {failure.detail.rstrip('.')}." if failure else "")
