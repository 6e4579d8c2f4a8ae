"""The HTTP service on loopback, in a thread of the tests' own process."""

import threading
from contextlib import contextmanager

import httpx

from mtid_runtime.robot.service.server import bind, create_server
from mtid_runtime.robot.service.sessions import Sessions
from tests.robot.blocks import picture_file

NUMBERS = [0.5] * 24
JSON = {"content-type": "application/json"}


@contextmanager
def serving(planner, token=None, **options):
    with (
        bind("127.0.0.1", 0, token) as listener,
        Sessions(planner, max_age=600, **options) as sessions,
    ):
        server = create_server(sessions, token)
        listener.listen()
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            with connect(listener.getsockname()[1]) as client:
                client.sessions = sessions
                yield client
        finally:
            server.should_exit = True
            thread.join()


def connect(port):
    """Plain HTTP needs no certificates, which are slow to load."""
    url = f"http://127.0.0.1:{port}"
    return httpx.Client(base_url=url, timeout=300, trust_env=False, verify=False)


def refused(reply, status, *words):
    assert reply.status_code == status, reply.text
    assert all(word in reply.json()["error"] for word in words), reply.text
    return True


def film(client, stretch, **query):
    for frame, seconds in stretch[::2]:
        address = query | {"timestamp": seconds}
        sent = client.post("/frames", params=address, content=picture_file(frame))
    return sent.json()
