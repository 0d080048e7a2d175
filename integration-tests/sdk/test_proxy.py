"""Reaching a guest's own servers through the node's port."""

import http.client
import os
import random

import pytest
import raw
from e2b import Sandbox
from raw import request
from serving import route, serve, websocket
from websockets.exceptions import ConnectionClosedError

ANYWHERE, LOOPBACK_ONLY = 8080, 8081


@pytest.fixture(scope="module")
def host(sbx):
    serve(sbx, "0.0.0.0", ANYWHERE)
    serve(sbx, "127.0.0.1", LOOPBACK_ONLY)
    return sbx


@pytest.mark.machine_only
@pytest.mark.parametrize("port", [ANYWHERE, LOOPBACK_ONLY])
def test_a_request_arrives_as_sent_but_without_the_api_key(host, port):
    headers = {"Host": host.get_host(port), "X-Own": "kept", "X-API-Key": os.environ["E2B_API_KEY"]}
    seen = request("GET", "/a%2Fb/../c?q=%20+&r", headers=headers).json()
    assert seen["path"] == "/a%2Fb/../c?q=%20+&r"
    assert (seen["headers"]["host"], seen["headers"]["x-own"]) == (host.get_host(port), "kept")
    assert "x-api-key" not in seen["headers"]


@pytest.mark.parametrize("port", [ANYWHERE, LOOPBACK_ONLY])
def test_large_bodies_pass_both_ways(host, port):
    body = random.Random(port).randbytes(3 << 20)
    assert request("POST", "/", body, route(host, port)).body == body


@pytest.mark.machine_only
def test_a_response_is_passed_on_before_it_ends(host):
    connection = raw.connect()
    connection.request("GET", "/stream", headers=route(host, ANYWHERE))
    response = connection.getresponse()
    assert response.readline() == b"first\n"
    request("POST", "/", b"", route(host, ANYWHERE))
    assert response.read() == b"last\n"


@pytest.mark.parametrize("port", [ANYWHERE, LOOPBACK_ONLY])
def test_websockets(host, port):
    with websocket(host, port) as socket:
        for message in ["héllo", b"\x00\xff"]:
            socket.send(message)
            assert socket.recv() == message


@pytest.mark.parametrize("port", [9, 49984, 49985])
def test_closed_ports_and_the_agents_own_are_not_open(sbx, port):
    answer = request("GET", "/health", headers=route(sbx, port))
    assert (answer.status, answer.json()["code"]) == (502, 502)
    assert "port is not open" in answer.json()["message"]


@pytest.mark.machine_only
def test_bad_routes(sbx):
    assert request("GET", "/", headers=route(sbx, 70000)).json()["code"] == 400
    answer = request("GET", "/health", headers={"E2b-Sandbox-Id": "no/such id"})
    assert (answer.status, answer.json()["sandboxId"]) == (502, "no/such id")
    assert "was not found" in answer.json()["message"]
    assert answer.headers["Access-Control-Allow-Origin"] == "*"


@pytest.mark.machine_only
def test_signed_urls_find_their_sandbox(sbx):
    def path_of(url):
        return url.removeprefix(os.environ["E2B_SANDBOX_URL"])

    upload = path_of(sbx.upload_url("a b.txt", use_signature_expiration=600))
    assert request("POST", upload, b"signed", {"Content-Type": "application/octet-stream"}).status == 200
    download = path_of(sbx.download_url("a b.txt"))
    assert request("GET", download, headers={}).body == b"signed"
    assert request("GET", download.replace("b.txt", "c.txt"), headers={}).status == 401


@pytest.mark.machine_only
def test_a_kill_cuts_streams_instead_of_ending_them():
    with Sandbox.create(timeout=600) as sandbox:
        serve(sandbox, "0.0.0.0", ANYWHERE)
        connection = raw.connect()
        connection.request("GET", "/stream", headers=route(sandbox, ANYWHERE))
        response = connection.getresponse()
        with websocket(sandbox, ANYWHERE) as socket:
            sandbox.kill()
            with pytest.raises(ConnectionClosedError):
                socket.recv()
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()
