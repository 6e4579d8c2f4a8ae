"""What HTTP adds to a request, and how the service stands up to many clients.

python -m mtid_bench.service_load X.bundle
"""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple

import typer

from mtid_bench.latency.lineup import stored_queries
from mtid_bench.timing import Job, percentile_ms, take_turns, timed
from mtid_runtime.bundle import Bundle
from mtid_runtime.cli.command import BundleArgument, new_app, run
from mtid_runtime.cli.terminal import print_json
from mtid_runtime.errors import BackendError
from mtid_runtime.planner import Planner
from mtid_runtime.report import as_json

app = new_app()
SERVE_FLAGS = ("--port", "0", "--backend", "onnxruntime", "--threads", "1")
_READINGS = 6


class _Query(NamedTuple):
    method: str
    ends: dict[str, Any]
    body: bytes
    answer: dict[str, Any]


@app.command()
def measure(
    bundle: BundleArgument,
    runs: Annotated[int, typer.Option(min=1, help="Timed requests of each kind.")] = 500,
    clients: Annotated[int, typer.Option(min=1, max=64)] = 16,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="Of the load test.")] = 60,
) -> None:
    """Start mtid-serve on loopback and compare it with Python, on one CPU thread each."""
    opened = Bundle.open(bundle)
    methods = ["plan", "route"] if "guide" in opened.manifest.graphs else ["plan"]
    with (
        Planner.load(bundle, "onnxruntime", threads=1) as planner,
        serving(bundle) as (port, server),
    ):
        queries = []
        for start, goal, _ in zip(*stored_queries(opened), strict=True):
            ends = {"start": start, "goal": goal}
            for method in methods:
                answer = as_json(getattr(planner, method)(**ends), planner)
                queries.append(_Query(method, ends, _body(ends), answer))
        report = {
            method: _overhead(planner, port, [q for q in queries if q.method == method], runs)
            for method in methods
        }
        report["load"] = _load(port, server.pid, queries, clients, seconds)
    print_json(report)
    raise typer.Exit(1 if report["load"]["wrong"] else 0)


@contextmanager
def serving(bundle: Path) -> Iterator[tuple[int, "subprocess.Popen[str]"]]:
    """mtid-serve on loopback and one CPU thread, as its port and its process."""
    script = "import os; os.environ.pop('MTID_TOKEN', 0); from mtid.launch import serve; serve()"
    command = [sys.executable, "-W", "ignore", "-c", script, str(bundle), *SERVE_FLAGS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            yield announced_port(server.stderr.readline()), server
        finally:
            server.kill()


def announced_port(line: str) -> int:
    if not (port := re.search(r"http://.*:(\d+)$", line)):
        raise BackendError(f"mtid-serve did not start. {line}")
    return int(port[1])


def _body(ends: dict[str, Any]) -> bytes:
    return json.dumps({name: values.tolist() for name, values in ends.items()}).encode()


def _post(connection: http.client.HTTPConnection, query: _Query) -> object:
    connection.request("POST", f"/{query.method}", query.body, {"Content-Type": "application/json"})
    return json.load(connection.getresponse())


def _post_plainly(connection: socket.socket, replies: BinaryIO, query: _Query) -> object:
    """In one write, as examples/route_client.cpp does, and without the cost of Python's client."""
    head = (
        f"POST /{query.method} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(query.body)}\r\n\r\n"
    )
    connection.sendall(head.encode() + query.body)
    headers = b""
    while (line := replies.readline()).strip():
        headers += line
    if not headers.startswith(b"HTTP/1.1 200"):
        raise BackendError(f"mtid-serve refused a stored query: {headers!r}")
    return json.loads(replies.read(int(re.findall(rb"content-length: (\d+)", headers)[0])))


def _overhead(planner: Planner, port: int, queries: list[_Query], runs: int) -> dict[str, Any]:
    """Medians, taken in turns. Writing the JSON is the client's own cost, and is shown apart."""
    with (
        closing(http.client.HTTPConnection("127.0.0.1", port)) as connection,
        socket.create_connection(("127.0.0.1", port)) as plain,
        plain.makefile("rb") as replies,
    ):
        ways: dict[str, Callable[[_Query], object]] = {
            "python_ms": lambda query: getattr(planner, query.method)(**query.ends),
            "http_ms": lambda query: _post(connection, query),
            "writing_json_ms": lambda query: _body(query.ends),
            "socket_ms": lambda query: _post_plainly(plain, replies, query),
        }
        times = take_turns([_asking(way, queries) for way in ways.values()], runs, rounds=runs)
    p50 = {name: percentile_ms(seconds, 50) for name, seconds in zip(ways, times, strict=True)}
    return p50 | {f"added_{way}": p50[way] - p50["python_ms"] for way in ("http_ms", "socket_ms")}


def _asking(way: Callable[[_Query], object], queries: list[_Query]) -> Job:
    waiting = cycle(queries)
    return timed(lambda: way(next(waiting)))


def _load(
    port: int, pid: int, queries: list[_Query], clients: int, seconds: float
) -> dict[str, Any]:
    """Every reply must equal Python's. The server's memory is read at even intervals."""
    end = time.monotonic() + seconds

    def client(first: int) -> list[bool]:
        right: list[bool] = []
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            while not right or time.monotonic() < end:
                query = queries[(first + len(right)) % len(queries)]
                right.append(_post(connection, query) == query.answer)
        return right

    with ThreadPoolExecutor(clients) as pool:
        results, memory = pool.map(client, range(clients)), []
        for _ in range(_READINGS):
            time.sleep(seconds / _READINGS)
            resident = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
            memory.append(round(int(resident) * 1024 / 1e6, 1))
        right = [one for result in results for one in result]
    return {"requests": len(right), "wrong": right.count(False), "server_memory_mb": memory}


if __name__ == "__main__":
    run(app)
