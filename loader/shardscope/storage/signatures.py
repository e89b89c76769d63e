"""Which parameters of a URL's query grant access to an object, as opposed to naming it.

When in doubt a parameter names the object: that may cost a cache miss, where the opposite mixes up data.
"""

import re
from urllib.parse import unquote

_GRANTS_ACCESS = re.compile(
    r"""
    x-(amz|goog)-.* | (aws|oss)?accesskeyid | googleaccessid | key-pair-id  # S3, GCS, CloudFront
    | x-oss-(credential|date|signature-version|additional-headers) | temp_url_.*  # Alibaba, Swift
    | (?!.*(page|next|continuation|start|end|eos|bos|pad)).*token_*
    | (.*[-_])?(signature|sig|hmac|secret|password|credentials?|expires|expiry|expiration)
    | (x-)?(api|access|auth)[-_]?key | auth | authorization | jwt
    """,
    re.VERBOSE,
)
# Names too plain to judge alone. They count only in a query that has one of the signatures.
_SIGNATURES = {"signature", "x-amz-signature", "x-goog-signature", "sig"}
_PART_OF_SIGNATURE = re.compile(
    r"""
    policy | hash-algorithm | keyname | urlprefix | x-id | x-xet-cas-uid | response-.*
    | s(v|s|rt|r|p|t|e|ip|pr|i|dd|es|cid|aoid|uoid|duoid) | sk(oid|tid|t|e|s|v|dutid) | rsc[cdelt]  # SAS
    """,
    re.VERBOSE,
)


def without_signature(query: str) -> str:
    parameters = [(unquote(each.partition("=")[0]).lower(), each) for each in query.split("&") if each]
    signed = any(name in _SIGNATURES for name, _ in parameters)
    return "&".join(
        parameter
        for name, parameter in parameters
        if not (_GRANTS_ACCESS.fullmatch(name) or (signed and _PART_OF_SIGNATURE.fullmatch(name)))
    )
