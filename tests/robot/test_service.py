"""The HTTP service, through real servers on loopback."""

import base64
import http.client
import inspect
import json
import re
import shutil
import signal
import socket
import subprocess
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from mtid_runtime import Planner
from mtid_runtime.errors import BackendError
from mtid_runtime.report import as_json
from mtid_runtime.robot.service import gate, parsing
from mtid_runtime.robot.service.server import read_token
from mtid_runtime.routing.query import RouteQuery, Run
from tests.robot.blocks import STEPS, TASK, picture_file, running, stretches
from tests.robot.serving import JSON, NUMBERS, refused, serving
from tests.videos import plain
from tests.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore::mtid_runtime.MtidWarning")

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def client(planner):
    with serving(planner) as client:
        client.put("/session")
        yield client


@pytest.fixture(scope="module")
def diffusion(bundle):
    with Planner.load(bundle.root, "onnxruntime", threads=1) as planner, serving(planner) as client:
        yield client


def picture(frame, kind="PNG"):
    return {"picture": base64.encodebytes(picture_file(frame, kind)).decode()}


def test_health_and_model(client, diffusion, planner):
    assert diffusion.get("/health").json() == {
        "ready": True,
        "backend": "onnxruntime",
        "precision": "fp32",
        "camera": None,
    }
    model = client.get("/model").json()
    assert model["steps"] == list(planner.manifest.steps) and TASK in model["tasks"]
    assert (model["observation_dim"], model["window"], model["routes"]) == (24, "before", True)
    assert model["checksum"] == planner.manifest.source.sha256
    assert refused(client.get("/docs"), 404, "/openapi.json")


def test_replies_are_what_mtid_plan_prints(client, diffusion, bundle, blocks_bundle, cli, tmp_path):
    np.save(file := tmp_path / "o.npy", np.array(NUMBERS, np.float32))
    flags = ("--start", file, "--backend", "onnxruntime", "--json")
    plan = {"start": NUMBERS, "goal": [NUMBERS[:8]] * 3, "samples": 9, "seed": 4}
    printed = cli("mtid-plan", bundle.root, *flags, "--goal", file, "--samples", 9, "--seed", 4)
    assert diffusion.post("/plan", json=plan).json() == printed.json
    route = {"start": NUMBERS, "goal": STEPS[2], "done": STEPS[:1], "avoid": STEPS[1:2]}
    asked = ("--goal-step", STEPS[2], "--done", STEPS[0], "--avoid", STEPS[1])
    printed = cli("mtid-plan", blocks_bundle.root, *flags, *asked)
    assert client.post("/route", json=route).json() == printed.json


def test_python_and_http_take_the_arguments_of_one_query(client):
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    defaults = vars(RouteQuery())
    _, start, *others = inspect.signature(Planner.route).parameters.values()
    assert {argument.name: argument.default for argument in others} == defaults
    assert set(schemas["RouteRequest"]["properties"]) == {start.name, *defaults}
    assert schemas["RouteRequest"]["required"] == [start.name]
    assert set(schemas["SessionSettings"]["properties"]) == {*vars(Run()), "follow", "id"}


def test_pictures_are_observations(client, planner):
    first, last = stretches()[0][0][0], stretches()[-1][-1][0]
    expected = planner.plan(planner.vision.picture(first), planner.vision.picture(last))
    reply = client.post("/plan", json={"start": picture(first), "goal": picture(last)})
    assert reply.json() == as_json(expected, planner)
    assert client.post("/route", json={"start": picture(first, "JPEG")}).status_code == 200


def test_a_camera_and_a_session_follow_a_task_to_its_end(planner):
    with serving(planner) as client:
        assert client.put("/session", json={"task": TASK}).json()["done"] == []
        assert refused(client.post("/session/route"), 409, "needs 3 s")
        for number, stretch in enumerate(stretches()):
            for frame, seconds in stretch:
                sent = client.post(f"/frames?timestamp={seconds}", content=picture_file(frame))
            assert sent.json()["ready"]
            route = client.post("/session/route", json={}).json()
            assert (route["steps"], route["finished"]) == (STEPS[number:], number == 3)
            alone = {"start": "camera", "done": STEPS[:number], "task": TASK}
            assert client.post("/route", json=alone).json() == route
            for step in route["steps"][:1]:
                client.post("/session/done", json={"step": step})
        client.post("/session/avoid", json={"step": STEPS[0]})
        progress = {"goal": None, "task": TASK, "done": STEPS, "avoid": STEPS[:1], "skip": []}
        assert client.get("/session").json() == progress
        client.sessions.find("default").camera.max_age = 1e-6
        assert refused(client.post("/route", json={"start": "camera"}), 409, "stale")
        assert "stale" in client.get("/health").json()["camera"]["problem"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/route", {"start": [1, 2]}, "expected 24 values"),
        ("/route", {"start": [[1], [2, 3]]}, "not an array"),
        ("/route", {"start": [float("nan")] * 24}, "NaN"),
        ("/route", {"start": [10**400] * 24}, "start"),
        ("/route", {"start": [True] * 24}, "start must be"),
        ("/route", {"start": "now.npy"}, 'start must be "camera"'),
        ("/route", {"start": {"picture": "now.jpg"}}, "no path or URL"),
        ("/route", {"start": {"picture": "AAAA"}}, "not a readable picture"),
        ("/route", {"start": picture(plain(0), "TIFF")}, "Use JPEG or PNG"),
        ("/route", {"start": NUMBERS, "goal": "camera"}, "Unknown step"),
        ("/route", {"start": NUMBERS, "goal": "done.jpg"}, "Unknown step"),
        ("/route", {"start": NUMBERS, "done": ["stack rde"]}, "stack red"),
        ("/route", {"start": NUMBERS, "done": "stack red"}, "done must be"),
        ("/route", {"start": NUMBERS, "lenght": 3}, "lenght is not known"),
        ("/session/route", {"done": []}, "done is not known. This request takes start, length"),
        ("/session/done", {}, "step is missing. This request takes step, id."),
        ("/route", {"start": NUMBERS, "length": 65}, "length must be"),
        ("/route", {}, "start is missing"),
        ("/route", [], "must be an object"),
        ("/route", None, "object"),
        ("/route", {str(key): 0 for key in range(99)}, "a few keys"),
        ("/plan", {"start": NUMBERS, "goal": STEPS[0]}, "/route"),
        ("/plan", {"start": NUMBERS, "goal": NUMBERS, "samples": 1001}, "at most 1000"),
        ("/plan", {"start": NUMBERS, "goal": NUMBERS, "noise": [1]}, "noise has shape"),
        ("/session/done", {"step": "nothing"}, "Unknown step"),
        ("/session/skip", {"step": STEPS[0], "id": 1.5}, "id must be text or a whole number"),
        ("/session/done", {"step": STEPS[0], "id": ""}, "1 to 200 characters"),
        ("/session/done?sesion=left", {"step": STEPS[0]}, "takes only one session"),
        ("/session/route?session=a&session=b", {}, "takes only one session"),
        ("/session/route?session=", {}, "1 to 64 printable"),
        ("/frames?timestamp=1&session=caf%E9", {}, "1 to 64 printable"),
        ("/frames?timestamp=nan", {}, "finite"),
        ("/frames?timestamp=soon", {}, "time in seconds"),
        ("/frames?timestamp=1", {}, "The frame is not a readable picture"),
    ],
)
def test_bad_input_gets_our_message(client, path, body, words):
    assert refused(client.post(path, content=json.dumps(body), headers=JSON), 422, words)


def test_bodies_that_are_not_json(client):
    for content in (b"{'start': 1}", b"[" * 100_000, b'"\xff"', rb'"\ud800"'):
        assert refused(client.post("/route", content=content, headers=JSON), 400, "not JSON")
    assert refused(client.post("/route", data={"start": "camera"}), 415, "application/json")
    form = client.post("/frames?timestamp=1", files={"frame": picture_file(plain(0))})
    assert refused(form, 415, "--data-binary")
    marked = json.dumps({"start": NUMBERS}).encode("utf-8-sig")
    assert client.post("/route", content=marked, headers=JSON).status_code == 200


def test_what_a_bundle_cannot_do_is_refused(diffusion):
    assert refused(diffusion.post("/route", json={"start": NUMBERS}), 422, "mtid guide")
    for start in ("camera", picture(plain(0))):
        reply = diffusion.post("/plan", json={"start": start, "goal": NUMBERS})
        assert refused(reply, 422, "no encoder")


def test_huge_numbers_are_no_fault_of_the_service(client, diffusion):
    for size in (3e38, 1e20, 1e-40):
        ends = {"start": [size] * 24, "goal": [-size] * 24}
        for service, path in ((client, "/route"), (client, "/plan"), (diffusion, "/plan")):
            assert service.post(path, json=ends).status_code in (200, 422)


def test_a_failed_back_end_is_the_services_fault(client, planner, monkeypatch):
    def fail(*_, **__):
        raise BackendError("The GPU fell over.")

    monkeypatch.setattr(planner, "route", fail)
    assert refused(client.post("/route", json={"start": NUMBERS}), 500, "fell over")


def begin_request(port, length):
    """A request whose body is yet to be sent."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    connection.request("POST", "/route", headers=JSON | {"content-length": str(length)})
    return closing(connection)


def test_sizes_past_the_limits_are_refused_at_once(client, monkeypatch):
    with begin_request(client.base_url.port, gate.MAX_BODY_BYTES + 1) as connection:
        assert connection.getresponse().status == 413
    with socket.create_connection(("127.0.0.1", client.base_url.port), 300) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(2**16 + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"
    large = picture_file(np.zeros((3200, 3200), np.uint8))
    assert refused(client.post("/frames?timestamp=1", content=large), 422, "10 million")
    monkeypatch.setattr(parsing, "MAX_WHOLE_PIXELS", 1000)
    assert refused(client.post("/route", json={"start": picture(plain(0))}), 422, "64 × 48")
    jpeg = {"start": picture(plain(0), "JPEG")}
    assert client.post("/route", json=jpeg).is_success
    monkeypatch.setattr(parsing, "MAX_PICTURE_PIXELS", 1000)
    assert refused(client.post("/route", json=jpeg), 422, "64 × 48")
    monkeypatch.setattr(gate, "MAX_BODY_BYTES", 100)
    assert refused(client.post("/route", content=iter([b" " * 60] * 2), headers=JSON), 413)
    monkeypatch.setattr(gate, "BODY_SECONDS", 0.05)
    with begin_request(client.base_url.port, 50) as connection:
        assert connection.getresponse().status == 408


def test_a_busy_service_answers_health_and_frames_and_limits_its_queue(
    client, planner, monkeypatch
):
    began, go, plan = threading.Event(), threading.Event(), planner.plan

    def slow(*ends, **options):
        began.set()
        assert go.wait(300)
        return plan(*ends, **options)

    monkeypatch.setattr(planner, "plan", slow)
    query = {"start": NUMBERS, "goal": NUMBERS}
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(client.post, "/plan", json=query)
        try:
            assert began.wait(300)
            assert client.post("/route", json=query).status_code == 200
            monkeypatch.setattr(gate, "MAX_WAITING", 1)
            assert refused(client.post("/plan", json=query), 429, "waiting")
            assert client.get("/health").json()["ready"]
            assert client.post("/frames?timestamp=1", content=picture_file(plain(0))).is_success
        finally:
            go.set()
        assert held.result().status_code == 200
    assert client.post("/plan", json=query).status_code == 200


def test_a_web_page_cannot_call_it(client):
    for headers in (
        {"origin": "http://page.invalid"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"host": "page.invalid:8000"},
        {"host": "127.0.0.1.page.invalid"},
    ):
        assert refused(client.get("/model", headers=headers), 403)
        assert refused(client.put("/session", json={}, headers=headers), 403)
    for host in ("localhost", "LOCALHOST:8000", "[::1]:8000"):
        assert client.get("/model", headers={"host": host}).status_code == 200


def test_a_token_is_demanded_of_every_request(planner):
    with serving(planner, "s3cret") as client:
        for sent in (b"", b"Bearer", b"Bearer s3cre", b"Basic s3cret", b"Bearer s3cr\xe9t"):
            assert refused(client.get("/health", headers={"authorization": sent}), 401, "Bearer")
        right = {"authorization": "bearer s3cret", "host": "robot.invalid"}
        assert client.get("/openapi.json", headers=right).json()["security"] == [{"token": []}]
        assert refused(client.get("/health", headers=right | {"origin": "null"}), 403)


def test_the_command_checks_its_address_and_token_first(cli, tmp_path, monkeypatch, client):
    monkeypatch.delenv("MTID_TOKEN", raising=False)
    for host in ("0.0.0.0", "::", ""):
        assert cli("mtid-serve", "absent.bundle", "--host", host).refused("needs a token")
    assert cli("mtid-serve", "absent.bundle", "--port", client.base_url.port).refused("in use")
    monkeypatch.setenv("MTID_TOKEN", "other")
    (file := tmp_path / "token").write_bytes(b"\xef\xbb\xbf s3cret\r\n\r\n")
    assert (read_token(file), read_token(None)) == ("s3cret", "other")
    for content in (b"\n", b"two words", "s3cret".encode("utf-16")):
        file.write_bytes(content)
        assert cli("mtid-serve", "absent.bundle", "--token-file", file).refused(file, "one word")


def test_sixteen_clients_get_pythons_answers(client, diffusion):
    def one_client(seed):
        service, name = (client, "route") if seed % 2 else (diffusion, "plan")
        planner = service.sessions.planner
        for start, goal in np.random.default_rng(seed).standard_normal((4, 2, 24)).tolist():
            reply = service.post(f"/{name}", json={"start": start, "goal": goal})
            assert reply.json() == as_json(getattr(planner, name)(start, goal), planner)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(one_client, range(16)))


def test_sigterm_finishes_the_request_under_way(blocks_bundle):
    with running("serve", blocks_bundle.root, "--port", 0, "--backend", "onnxruntime") as process:
        port = int(re.search(r"http://127\.0\.0\.1:(\d+)", process.stderr.readline())[1])
        body = json.dumps({"start": NUMBERS}).encode()

        def closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) != 0

        with begin_request(port, len(body)) as connection:
            assert httpx.get(
                f"http://127.0.0.1:{port}/health", timeout=300, trust_env=False
            ).is_success
            process.send_signal(signal.SIGTERM)
            wait_for(closed)
            connection.send(body)
            assert "steps" in json.load(connection.getresponse())
        assert process.wait(300) == 0 and "Traceback" not in process.stderr.read()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_cpp_client(client, planner, tmp_path):
    program, numbers = tmp_path / "client", tmp_path / "start.txt"
    flags = ("-std=c++17", "-Wall", "-Wextra", "-Werror", "-o", program)
    subprocess.run(["g++", *flags, EXAMPLES / "route_client.cpp"], check=True)
    np.savetxt(numbers, start := planner.vision.picture(stretches()[1][-1][0]))

    def ask(*done):
        command = [program, str(client.base_url.port), numbers, *done]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    expected = as_json(planner.route(start, done=STEPS[:2]), planner)
    assert json.loads(ask(*STEPS[:2]).stdout) == expected
    mistake = ask('a "b"\\\t')
    assert mistake.returncode == 1 and "Unknown step" in mistake.stderr

    def call(*words):
        command = [program, str(client.base_url.port), *words]
        named = {"MTID_SESSION": "arm 2/é"}
        return json.loads(subprocess.check_output(command, env=named, timeout=300))

    for _ in range(2):
        call("--begin", "job")
        assert call("--done", STEPS[0], "job-1")["done"] == STEPS[:1]
    assert client.get("/session", params={"session": "arm 2/é"}).json()["done"] == STEPS[:1]
    assert call("--next", numbers) == as_json(planner.route(start, done=STEPS[:1]), planner)
    assert call("--end") == {"ended": True}
    numbers.unlink()
    assert "Cannot open" in ask().stderr


def test_generated_requests_get_no_5xx(client):
    """A tenth of MTID_TEST_EXAMPLES for each route, both with and against the description."""
    description = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    url, statuses = str(client.base_url), defaultdict(list)
    checks = [not_a_server_error, response_schema_conformance]
    for path in description.values():
        for operation in path.values():
            modes = list(GenerationMode) if operation.body else [GenerationMode.POSITIVE]
            cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes)

            @settings(max_examples=settings().max_examples // 10)
            @given(cases)
            def send(case):
                client.put("/session")
                case.call_and_validate(url, checks=checks, timeout=300)
                if isinstance(case.body, dict):  # generated observations never reach the planner
                    case.body |= dict.fromkeys({"start", "goal"} & set(case.body), NUMBERS)
                    reply = case.call_and_validate(url, checks=checks, timeout=300)
                    statuses[case.path].append(reply.status_code)

            send()
    assert 200 in statuses["/plan"] and 200 in statuses["/route"]
