"""redkey is a good guest of a server. Each server here is the test's own, on loopback."""

import json
import socket
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import redkey
from redkey_properties.adapters import server as adapter
from redkey_properties.reference.server import Engine

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:.*in case it charges")]

SECRET = "sk-the/secret-0123"


@pytest.fixture
def serve():
    """`answer(request, number)` may give a status, a text and headers in place of the engine's."""
    pytest.importorskip("urllib3")
    engine, servers = Engine(), ExitStack()

    def start(answer=lambda request, number: None, models=("tiny",)):
        seen = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.reply(200, json.dumps({"data": [{"id": name} for name in models]}))

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                seen.append((self.headers["Authorization"], body))
                self.reply(*answer(self, len(seen)) or engine.send(self.path[3:], body))

            def reply(self, status, text, headers=()):
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        http = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        http.handle_error = lambda *_: None  # some tests hang up on it
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        servers.callback(http.shutdown)
        return f"http://127.0.0.1:{http.server_port}/v1", seen

    with servers:
        yield start


def first(subject):
    return redkey.check(subject, claims="server.output").results[0]


def test_the_cost_is_stated_before_any_is_caused(serve):
    url, seen = serve()
    warning = pytest.warns(UserWarning, match="at most 1,000 requests")
    with warning, pytest.raises(redkey.UsageError):
        redkey.check(url, "no such target")
    assert seen == []


def test_a_key_is_sent_and_never_shown(serve, shell, tmp_path, monkeypatch):
    def echo(request, number):
        return (500, json.dumps({"error": str(request.headers)})) if number > 6 else None

    url, seen = serve(echo)
    monkeypatch.setenv("REDKEY_API_KEY", SECRET)
    done = shell("redkey", "check", url, "--claim", "server.output", "--report", "out")
    assert (done.returncode, seen[0][0]) == (1, f"Bearer {SECRET}")
    assert f"redkey: note: {url} will get at most" in done.stderr
    assert 'Bearer $REDKEY_API_KEY" -d' in done.stdout
    files = (path.read_text() for path in (tmp_path / "out").iterdir() if path.is_file())
    assert not any("secret" in text for text in (done.stdout, done.stderr, *files))


@pytest.mark.parametrize("command", ["check", "bench"])
def test_a_password_in_the_url_is_refused_unseen(serve, shell, tmp_path, command):
    url = serve()[0].replace("//", "//me:secret@")
    done = shell("redkey", command, url, "--json", "run.json")
    assert (done.returncode, "secret" in done.stdout + done.stderr) == (2, False)
    assert not (tmp_path / "run.json").exists()


def test_a_redirect_to_another_host_is_not_followed(serve):
    other, seen = serve()
    url, _ = serve(lambda request, _: (307, "", [("Location", f"{other}/completions")]))
    with pytest.raises(redkey.UsageError, match="redirects to another host"):
        first(url)
    assert seen == []


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again(serve, status):
    url, seen = serve(lambda _, number: (status, "", [("Retry-After", "0")]) * (number == 1))
    assert first(url).verdict == "pass"
    assert seen[0] == seen[1]


def test_wrong_use_names_its_cause(serve):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        closed = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        attempts = {
            "can't be reached": lambda: first(closed),
            "needs a key": lambda: first(serve(lambda *_: (401, "No"))[0]),
            "no model 'tyni'": lambda: redkey.from_server(serve()[0], "tyni"),
            "several models": lambda: first(serve(models="ab")[0]),
            "usually ends in /v1": lambda: first(serve()[0].removesuffix("/v1")),
            "no valid host": lambda: first("http://127.0.0.1:port"),
        }
        for words, attempt in attempts.items():
            with pytest.raises(redkey.UsageError, match=words):
                attempt()


def test_a_hang_is_one_error(serve):
    over = threading.Event()
    url, seen = serve(lambda _, number: number > 6 and over.wait() and None)
    results = redkey.check(redkey.from_server(url, timeout=2)).results
    over.set()
    (error,) = (each for each in results if each.verdict.broken)
    assert (error.message, len(seen)) == ("The server gave no whole reply in 2 s.", 7)
    assert error.evidence[0].text.startswith(f"curl {url}/completions")


def test_a_reply_without_bounds_is_cut_off(serve, monkeypatch):
    monkeypatch.setattr(adapter, "_LARGEST", 2**20)
    assert "more than 1 MB" in first(serve(lambda *_: (200, " " * 2**21))[0]).message
