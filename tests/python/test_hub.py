"""Finding and downloading models, against a hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import TARE, run

import tare
from tare import TareError

COMMIT = "c0ffee" + "0" * 34
UNWANTED = ["pytorch_model.bin", "modeling.py", "consolidated.safetensors", "onnx/config.json"]


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        hub.requests.append((self.command, name))
        if "acme/tiny" not in path:
            self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            files = [{"rfilename": file} for file in hub.files]
            self.reply(
                200, json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": files}).encode()
            )
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            tag = hashlib.sha256(hub.files[name]).hexdigest()
            self.reply(200, hub.files[name], {"ETag": f'"{tag}"', "X-Repo-Commit": COMMIT})

    do_GET = do_HEAD  # noqa: N815

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """Serves one model, acme/tiny, to a `tare run` with a cache of its own."""

    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.files.pop("generation_config.json", None)
        self.files["part-1.safetensors"] = self.files.pop("model.safetensors")
        weights = self.files["part-1.safetensors"]
        header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
        self.tensors = set(header) - {"__metadata__"}
        self.list_shard("part-1.safetensors")
        self.files |= dict.fromkeys(UNWANTED, b"unwanted")
        self.home, self.token, self.requests = home, None, []
        self.snapshot = home / "hub/models--acme--tiny/snapshots" / COMMIT
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def list_shard(self, name):
        index = {"weight_map": dict.fromkeys(self.tensors, name)}
        self.files["model.safetensors.index.json"] = json.dumps(index).encode()

    def run(self, model="acme/tiny", **env):
        self.requests.clear()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_HUB_OFFLINE": "",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        } | env
        return run(*TARE, "run", model, "ab", "--max-tokens", 1, env=env)

    def downloads(self):
        return {name for method, name in self.requests if method == "GET" and name}

    def close(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(text_folder, tmp_path):
    server = Hub(text_folder, tmp_path / "home")
    yield server
    server.close()


def assert_fails(result, cause):
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert cause in line


def test_only_what_is_needed_is_fetched_and_only_once(hub):
    assert hub.run().returncode == 0
    assert hub.downloads() == set(hub.files) - set(UNWANTED)

    cached = hub.run(PYTHONPROFILEIMPORTTIME="1")
    assert cached.returncode == 0
    assert hub.requests == []
    imported = {line.rpartition("|")[2].strip() for line in cached.stderr.splitlines()}
    assert "tokenizers" in imported
    assert not imported & {"huggingface_hub", "numpy", "torch"}


@pytest.mark.parametrize("lost", ["part-1.safetensors", "tokenizer.json"])
def test_a_partial_snapshot_is_completed(hub, lost):
    hub.run()
    (hub.snapshot / lost).resolve().unlink()
    (hub.snapshot / lost).unlink()
    assert hub.run().returncode == 0
    assert hub.downloads() == {lost}


def test_without_a_hub_a_snapshot_runs_unless_it_is_known_to_be_partial(hub):
    hub.run()
    hub.close()
    repository = hub.snapshot.parents[1]
    (repository / ".no_exist" / COMMIT / "generation_config.json").unlink()
    assert hub.run().returncode == 0

    (repository / "trees").mkdir(exist_ok=True)
    listing = {"files": {"chat_template.jinja": {}}}
    (repository / "trees" / f"{COMMIT}.json").write_text(json.dumps(listing))
    assert_fails(hub.run(), "cannot be reached")


def test_a_gated_model_names_the_token_and_takes_it(hub):
    hub.token = "hf_made_up"
    assert_fails(hub.run(), "HF_TOKEN")
    assert hub.run(HF_TOKEN=hub.token).returncode == 0


def test_a_model_that_cannot_be_had_gives_one_line(hub):
    assert_fails(hub.run("acme/absent"), "acme/absent: no such folder, and no such model")
    assert_fails(hub.run(HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE is set")
    del hub.files["model.safetensors.index.json"]
    assert_fails(hub.run(), "safetensors only")
    assert not hub.downloads() & set(UNWANTED)


@pytest.mark.parametrize(
    ("shard", "cause"),
    [("../x.safetensors", "outside the folder"), ("pytorch_model.bin", "not a safetensors file")],
)
def test_an_index_cannot_ask_for_other_files(hub, shard, cause):
    hub.list_shard(shard)
    assert_fails(hub.run(), cause)
    assert shard not in {name for _, name in hub.requests}


def test_a_path_is_never_looked_for_on_the_hub(tmp_path):
    for model, cause in [
        ("./absent", "no such folder$"),
        (str(tmp_path / "absent"), "no such folder$"),
        (__file__, "is a file"),
        ("", "empty"),
    ]:
        with pytest.raises(TareError, match=cause):
            tare.hub.resolve(model)
