import pytest

from shardscope.storage import urls

OBJECT = "https://host/data/a.tar"
SIGNATURES = [
    "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=A%2F1&X-Amz-Date=1&X-Amz-Expires=9"
    "&X-Amz-SignedHeaders=host&X-Amz-Security-Token=t&X-Amz-Signature=f&x-id=GetObject",
    "AWSAccessKeyId=A&Signature=s%3D&x-amz-security-token=t&Expires=1",
    "X-Goog-Algorithm=GOOG4-RSA-SHA256&X-Goog-Credential=c&X-Goog-Date=1&X-Goog-Signature=f",
    "GoogleAccessId=a&Expires=1&Signature=s",
    "sp=r&st=1&se=2&spr=https&sv=2022-11-02&sr=b&skoid=o&sktid=t&skt=1&ske=2&sks=b&skv=1&sig=s",
    "response-content-disposition=inline&Policy=p&Signature=s&Key-Pair-Id=K",
    "token=t",
    "access_token=t&api_key=k",
]


@pytest.mark.parametrize("signature", SIGNATURES)
def test_a_signature_is_no_part_of_an_objects_identity(signature):
    assert urls.identity(f"https://me:pw@host/data/a.tar?{signature}") == OBJECT
    assert urls.identity(f"{OBJECT}?versionId=7&{signature}&part=3") == f"{OBJECT}?versionId=7&part=3"


@pytest.mark.parametrize(
    "url",
    [f"{OBJECT}?key=b.tar", f"{OBJECT}?sr=16000", f"{OBJECT}?page_token=2", "s3://b/a?token=1", "/a?sig=1"],
)
def test_whatever_may_name_an_object_stays_in_its_identity(url):
    assert urls.identity(url) == url


@pytest.mark.parametrize("folder", ["/data/v[1]/", "s3://bucket/v[1]/"])
def test_the_start_of_a_glob_can_be_literal(folder):
    prefix, expression = urls.glob(f"{folder}[ab]*.tar", literal=len(folder))
    assert prefix == folder
    assert expression.fullmatch(f"{folder}a0.tar")
    assert not expression.fullmatch(f"{folder}a0.tar".replace("[1]", "1"))
    assert urls.glob(f"{folder}a.tar", literal=len(folder)) is None
