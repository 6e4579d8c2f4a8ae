"""Runs over HTTP: several robots, retries, and what no caller can make the service hold."""

import json
import select
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mtid_runtime.robot.service import connections, gate, sessions
from tests.robot.blocks import STEPS, TASK, picture_file, stretches
from tests.robot.serving import JSON, NUMBERS, film, refused, serving

pytestmark = pytest.mark.filterwarnings("ignore::mtid_runtime.MtidWarning")


@pytest.fixture(scope="module")
def client(planner):
    with serving(planner) as client:
        yield client


def test_a_run_must_be_begun(client):
    def all_refused(query):
        for path in ("done", "avoid", "skip", "begin"):
            reply = client.post(f"/session/{path}{query}", json={"step": STEPS[0]})
            assert refused(reply, 409, "PUT /session")
        reply = client.post(f"/session/route{query}", json={"start": NUMBERS})
        assert refused(reply, 409, "PUT /session")
        return refused(client.get(f"/session{query}"), 409, "PUT /session")

    for query in ("", "?session=new"):
        assert refused(client.put(f"/session{query}", json={"done": ["dance"]}), 422)
        assert all_refused(query)
        assert client.put(f"/session{query}").is_success
        assert [client.delete(f"/session{query}").json()["ended"] for _ in "12"] == [True, False]
        assert all_refused(query)


def test_each_robot_has_its_own_run_and_camera(client):
    for done, name in enumerate(("left", "right")):
        assert film(client, stretches()[done], session=name)["ready"]  # before any run
        client.put(f"/session?session={name}", json={"task": TASK, "done": STEPS[:done]})
    for done, name in enumerate(("left", "right")):
        route = client.post(f"/session/route?session={name}").json()
        alone = {"start": "camera", "task": TASK, "done": STEPS[:done]}
        assert route["steps"] == STEPS[done:]
        assert client.post(f"/route?session={name}", json=alone).json() == route
    assert refused(client.post("/route", json=alone), 409)
    client.delete("/session?session=left")
    cameras = [client.get(f"/health?session={n}").json()["camera"] for n in ("left", "right")]
    assert [camera["ready"] for camera in cameras] == [False, True]
    half = (whole := picture_file(stretches()[1][0][0], "JPEG"))[: len(whole) * 3 // 4] + whole[-2:]
    assert client.post("/frames?session=right&timestamp=1", content=half).json()["dropped"] == 1


def test_retries_change_nothing(client):
    def send(_):
        client.put("/session?session=retries", json={"id": "job"})
        return client.post("/session/done?session=retries", json={"step": STEPS[0], "id": 7})

    with ThreadPoolExecutor(4) as pool:
        assert [reply.json()["done"] for reply in pool.map(send, range(8))] == [STEPS[:1]] * 8
    reply = client.post("/session/done?session=retries", json={"step": STEPS[1], "id": "7"})
    assert refused(reply, 422, "already used", STEPS[0])


def test_a_failed_step_blocks_the_route_until_it_is_waived(client):
    film(client, stretches()[0], session="blocked")
    client.put("/session?session=blocked", json={"task": TASK})
    client.post("/session/avoid?session=blocked", json={"step": STEPS[0]})
    route = client.post("/session/route?session=blocked").json()
    assert (route["steps"], route["finished"], set(route["blocked"])) == ([], False, set(STEPS))
    client.post("/session/skip?session=blocked", json={"step": STEPS[0]})
    route = client.post("/session/route?session=blocked").json()
    assert (route["steps"], route["ready"], route["blocked"]) == (STEPS[1:], STEPS[1:2], [])


def test_the_number_of_sessions_is_limited(planner, monkeypatch):
    with serving(planner, limit=2) as client:
        assert refused(client.put("/session?session=typo", json={"task": "Dance"}), 422)
        assert client.put("/session?session=a").is_success
        film(client, stretches()[0][:1], session="b")
        assert refused(client.put("/session?session=c"), 429, "limit is 2", "DELETE", "a, b")
        assert client.put("/session").is_success
        monkeypatch.setattr(sessions, "IDLE_SECONDS", 0)  # b has no run, and its frames stopped
        assert client.put("/session?session=c").is_success
        assert refused(client.put("/session?session=d"), 429, "a, c")
        client.delete("/session?session=a")
        assert client.put("/session?session=d").is_success


@pytest.mark.parametrize(
    ("head", "item", "tail", "words"),
    [
        (b"[", b"[],", b"[]]", "lists"),
        (b"[", b"{},", b"{}]", "lists"),
        (b"[", b"1,", b"1]", "values"),
        (b"[", b'"ab",', b"1]", "names"),
        (b'["\\\\",', b"[],", b'"\\""]', "lists"),
        ('"🙂'.encode(), b"a", b'"', "not ASCII"),
        (b'"\\ud83d\\ude42', b"a", b'"', "not ASCII"),
        (b'{"', b"a", b'": 1}', "start must be"),
        (b'{"picture": "', b"ab ", b'"}', "picture"),
    ],
)
def test_no_body_takes_much_memory(client, head, item, tail, words):
    body = b'{"start": %s%s%s}' % (head, item * (15 * 2**20 // len(item)), tail)
    tracemalloc.start()
    try:
        reply = client.post("/route", content=body, headers=JSON)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refused(reply, 422, words) and peak < 100e6


def test_large_bodies_take_turns_and_none_is_refused(client, monkeypatch):
    monkeypatch.setattr(gate, "_ROOM", 2**20)
    body = json.dumps({"start": NUMBERS}).ljust(2**20)
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: client.post("/route", content=body, headers=JSON), range(8))
        assert [reply.status_code for reply in replies] == [200] * 8


HEAD = b"GET /model HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize(
    ("opening", "drip"),
    [
        (b"", b""),
        (HEAD, b""),
        (HEAD + b"X: ", b"x"),
        (HEAD + b"\r\nGET", b""),
        (HEAD + b"Content-Length: 1000000\r\n\r\n", b"x"),
    ],
)
def test_a_quiet_or_slow_connection_is_closed(client, monkeypatch, opening, drip):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", client.base_url.port), 300) as connection:
        connection.sendall(opening)
        try:
            for _ in range(6000):
                connection.sendall(drip)
                if select.select([connection], [], [], 0.01)[0] and not connection.recv(2**16):
                    return
        except ConnectionError:
            return
    pytest.fail("It stayed open.")


def test_metrics(planner):
    with serving(planner) as client:
        film(client, stretches()[0], session="arm")
        blocked = {"start": "camera", "task": TASK, "done": [], "avoid": STEPS[:1]}
        client.post("/route?session=arm", json=blocked)
        client.post("/route", json={"start": [0] * 24})
        client.request("PATCH", "/made-up")
        client.get("/model", headers={"origin": "null"})
        figures = {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in text_string_to_metric_families(client.get("/metrics").text)
            for sample in family.samples
        }
    expected = {
        ("mtid_requests_total", "/route", "200", "POST"): 2,
        ("mtid_requests_total", "404", "other", "other"): 1,
        ("mtid_requests_total", "/model", "403", "GET"): 1,
        ("mtid_request_duration_seconds_count", "/route", "POST"): 2,
        ("mtid_answers_total",): 2,
        ("mtid_unfamiliar_answers_total",): 1,
        ("mtid_blocked_answers_total",): 1,
        ("mtid_camera_ready", "arm"): 1,
        ("mtid_camera_age_seconds", "default"): float("inf"),
    }
    assert {key: figures[key] for key in expected} == expected
