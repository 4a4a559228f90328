"""A web page may call the server only from a site that it was told of."""

import httpx2
import pytest
from support.scripted_server import ScriptedServer

from snell import ArgumentError
from snell.serve.options import Options

SITE, OTHER, ALLOWS = "https://app.example", "https://other.example", "access-control-allow-origin"


def preflight(server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = "authorization, x-api-key, anthropic-version"
    return httpx2.options(f"{server.url}/v1/messages", headers=headers, trust_env=False)


def test_a_preflight_needs_no_key_and_passes_only_for_an_allowed_site(actor, talker):
    passed = preflight(actor, SITE)
    assert (passed.status_code, passed.headers[ALLOWS]) == (200, SITE)
    assert "x-api-key" in passed.headers["access-control-allow-headers"]
    for refused in (preflight(actor, OTHER), preflight(talker, SITE)):
        assert refused.is_error and ALLOWS not in refused.headers


def test_an_allowed_site_still_needs_the_key_and_can_read_the_refusal(actor):
    answer = actor.http.get("/v1/models", headers={"Origin": SITE, "Authorization": "Bearer wrong"})
    assert (answer.status_code, answer.headers[ALLOWS]) == (401, SITE)


def test_a_server_with_no_key_answers_only_the_allowed_sites(tiny, tmp_path):
    with ScriptedServer(tiny, tmp_path, allow_origin=(SITE,)) as server:
        answers = [server.http.get("/v1/models", headers={"Origin": x}) for x in (SITE, OTHER)]
    assert [(x.status_code, x.headers.get(ALLOWS)) for x in answers] == [(200, SITE), (403, None)]


@pytest.mark.parametrize(
    ("origin", "words"),
    [
        ("*", "give --api-key"),
        *((x, "a scheme, a host") for x in ("a.example", f"{SITE}/a", "null")),
    ],
)
def test_an_origin_that_is_unsafe_or_malformed_is_refused(origin, words):
    with pytest.raises(ArgumentError, match=words):
        Options(allow_origin=(origin,))
