"""tare pull and tare list, against a hub on the loopback interface."""

import json

import pytest
from support import TARE
from test_hub import COMMIT, LATER, UNWANTED, Hub, assert_fails


@pytest.fixture
def hub(text_folder, tmp_path):
    server = Hub(text_folder, tmp_path / "home")
    yield server
    server.close()


def listed(hub):
    models = json.loads(hub.call(*TARE, "list", "--json").stdout)["models"]
    assert hub.requests == []
    return models


def test_a_pulled_model_is_listed_and_runs_without_the_hub(hub):
    assert listed(hub) == []
    assert hub.call(*TARE, "pull", "acme/tiny").stdout == f"{hub.snapshot}\n"
    fetched = hub.downloads()
    assert fetched == set(hub.files) - set(UNWANTED)
    assert (hub.run().returncode, hub.requests) == (0, [])

    [model] = listed(hub)
    assert (model["model"], model["runs"]) == ("acme/tiny", True)
    assert model["folder"] == str(hub.snapshot)
    assert model["bytes"] == sum(len(hub.files[name]) for name in fetched)
    heading, row = hub.call(*TARE, "list").stdout.splitlines()
    assert (heading.split(), row.split()[:2]) == (["model", "runs", "size"], ["acme/tiny", "yes"])

    (hub.snapshot / "part-1.safetensors").unlink()
    [model] = listed(hub)
    assert (model["runs"], model["status"]) == (False, "incomplete")
    assert "part-1.safetensors" in model["reason"]

    (hub.snapshot / "config.json").rename(hub.snapshot / "adapter_config.json")
    assert [model["status"] for model in listed(hub)] == ["adapter"]


def test_pull_takes_a_revision_and_refuses_what_cannot_run(hub):
    hub.commits[LATER] = hub.files | {"config.json": b'{"model_type": "later"}'}
    hub.branches = {"main": LATER, "v1": COMMIT}
    pulled = hub.call(*TARE, "pull", "acme/tiny", "--revision=v1", "--json")
    assert json.loads(pulled.stdout) == {"model": "acme/tiny", "folder": str(hub.snapshot)}
    assert [(model["revision"], model["runs"]) for model in listed(hub)] == [(COMMIT, True)]

    assert_fails(hub.call(*TARE, "pull", "acme/tiny"), '"later"')
    [model] = listed(hub)
    assert (model["revision"], model["status"]) == ("main", "unsupported")
    assert '"later"' in model["reason"]


def test_list_passes_over_a_damaged_entry_and_refuses_a_file(hub):
    (hub.home / "hub/models--acme--damaged/snapshots").mkdir(parents=True)
    (hub.home / "hub/models--acme--damaged/snapshots/stray").touch()
    result = hub.call(*TARE, "list")
    assert (result.returncode, result.stdout) == (0, "")
    assert "acme--damaged" in result.stderr
    assert_fails(hub.call(*TARE, "list", HF_HUB_CACHE=__file__), "is not a folder")
