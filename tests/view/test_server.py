"""What the view's server refuses, and how it finds runs."""

import http.client
import json
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from logged_runs import LoggedRun
from viewing import served


def get(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def files(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_it_only_reads_and_only_its_runs(tmp_path):
    run = LoggedRun(tmp_path / "runs/a").train(2)
    private = LoggedRun(tmp_path / "private").train(2, eval_every=1)
    (run.path / "eval_samples.jsonl").symlink_to(private.path / "eval_samples.jsonl")
    before = files(tmp_path)
    with served(tmp_path / "runs") as server:
        for question in ("overview?", "samples?search=a&", "group?step=1&", "prompt?step=1&"):
            assert get(server.url, f"/api/{question}run=a")[0] == 200
        for path in ("/a/config.toml", "/../private/config.toml", "/static/app.js"):
            assert get(server.url, path)[0] == 404
        for name in ("../private", private.path, "a&held_out=1", "a&step=-1"):
            status, body = get(server.url, f"/api/samples?run={name}")
            assert status == 400 and "twice" not in body
        assert {get(server.url, "/api/runs", x)[0] for x in ("POST", "PUT", "DELETE")} == {501}
    assert files(tmp_path) == before


def test_a_foreign_host_or_origin_is_refused(tmp_path):
    with served(tmp_path) as server:
        for path in ("/", "/api/runs"):
            for host in ("site.example", "127.0.0.1.site.example", "[", ""):
                assert get(server.url, path, Host=host)[0] == 403
            for origin in ("http://site.example", "null", "http://127.0.0.1:1"):
                assert get(server.url, path, Origin=origin)[0] == 403
            assert get(server.url, path, Origin=server.url[:-1])[0] == 200
            assert get(server.url, path, Host="localhost:9000")[0] == 200  # as through a tunnel


def test_a_key(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("AFTERWORD_API_KEY", raising=False)
    status, _, err = cli("view", ".", "--host", "0.0.0.0")
    assert status == 2 and "needs a key" in err
    with served(tmp_path, key="sesame") as server:
        given = "", "Bearer sesam", "Bearer sesame"
        assert [get(server.url, "/api/runs", Authorization=x)[0] for x in given] == [401, 401, 200]
        status, _, err = cli("view", ".", "--port", server.server_address[1])
        assert status == 2 and "another --port" in err
    assert "not a folder" in cli("view", "nowhere")[2]


def test_runs_of_one_name_are_told_apart(tmp_path):
    for path in ("x/run", "y/run", "sweep/lr/low"):
        LoggedRun(tmp_path / path)
    with served(*(tmp_path / x for x in ("x/run", "y/run", "y", "sweep"))) as server:
        runs = json.loads(get(server.url, "/api/runs")[1])["runs"]
    assert [run["name"] for run in runs] == ["x/run", "y/run", "lr/low"]


@pytest.mark.parametrize("name", ["metrics", "samples"])
def test_a_damaged_log_still_has_its_curves(tmp_path, name):
    run = LoggedRun(tmp_path / "a").train(1)
    with (run.path / f"{name}.jsonl").open("a") as file:
        file.write('{"step": 1, "rew\n')
    with served(run.train(2).path) as server:
        overview = json.loads(get(server.url, "/api/overview?run=a")[1])
        listing = json.loads(get(server.url, "/api/samples?run=a")[1])
    assert overview["curves"]["reward/mean"]["steps"] == [1, 2, 3]
    assert listing["count"] == 48
    assert (overview if name == "metrics" else listing)["damaged"] == 1


def test_the_command_prints_its_url_and_needs_no_torch(tmp_path):
    LoggedRun(tmp_path / "a").train(2)
    script = "import sys; sys.modules['torch'] = None; import afterword.__main__"
    command = [sys.executable, "-c", script, "view", tmp_path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert json.loads(get(url, "/api/overview?run=a")[1])["step"] == 2
        finally:
            process.terminate()
