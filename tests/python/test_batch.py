"""tare batch."""

import json
import subprocess

import pytest
from serving import wait_until
from support import TARE, output_of, run, user

import tare


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def results(path):
    return [json.loads(each) for each in path.read_text().splitlines()]


def test_a_bad_line_fails_alone(tmp_path, chat_folder):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        line(
            "a",
            "/v1/chat/completions",
            model="any",
            messages=[user("Hi")],
            max_tokens=4,
            temperature=0,
        ),
        "",
        "{not JSON",
        line("a", prompt="Hi"),
        line("b", prompt="Hi", top_p=2),
        line("c", "/v1/files"),
        line("d", prompt="Hi", stream=True),
        line("e", prompt="x" * (17 << 20)),
        "[" * 100_000,
        line("é", "/v1/responses", input="Hi", max_output_tokens=2),
    ]
    source.write_text("\r\n".join(lines), encoding="utf-8-sig")
    summary = json.loads(output_of(*TARE, "batch", chat_folder, source, output, "--json"))
    assert (summary["requests"], summary["failed"]) == (9, 7)
    first, *bad, last = results(output)
    expected = tare.LLM(chat_folder).chat([user("Hi")], max_tokens=4, temperature=0).text
    assert first["response"]["body"]["choices"][0]["message"]["content"] == expected
    assert (last["custom_id"], last["error"], last["response"]["status_code"]) == ("é", None, 200)
    causes = [
        "not valid JSON",
        "line 1 has the same",
        "top_p",
        "must POST",
        "no stream",
        "larger",
        "nested",
    ]
    for number, (result, cause) in enumerate(zip(bad, causes, strict=True), 3):
        assert result["error"]["message"].startswith(f"line {number}: ")
        assert cause in result["error"]["message"]
    assert sorted(tmp_path.iterdir()) == [source, output]


def test_a_killed_run_resumes(tmp_path, ids_folder):
    source, output, journal = (tmp_path / name for name in ("in", "out", "out.partial"))
    options = {"max_tokens": 100, "temperature": 0, "ignore_eos": True}
    source.write_text("\n".join(line(str(n), prompt=[n], **options) for n in range(150)))
    command = [*TARE, "batch", ids_folder, source, output, "--max-sequences=2", "--threads=1"]
    with subprocess.Popen(command) as process:
        wait_until(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 3)
        process.kill()
    assert not output.exists()
    with journal.open("ab") as file:
        file.write(b'149 0 {"torn')
    assert "from another input, model or options" in run(*command, "--kv=fp8").stderr

    assert 3 <= json.loads(output_of(*command, "--json"))["resumed"] < 150
    expected = tare.LLM(ids_folder).generate([[n] for n in range(150)], **options)
    found = [
        (each["custom_id"], each["response"]["body"]["choices"][0]["token_ids"])
        for each in results(output)
    ]
    assert found == [(str(n), each.tokens) for n, each in enumerate(expected)]


@pytest.mark.parametrize(
    ("name", "encoding", "flags", "cause"),
    [
        ("kept", "utf-8", [], "already exists; --force"),
        ("in", "utf-8", ["--force"], "would replace the input"),
        ("out", "utf-16", [], "not UTF-8"),
    ],
)
def test_nothing_is_lost(tmp_path, ids_folder, name, encoding, flags, cause):
    (tmp_path / "kept").write_text("mine")
    (tmp_path / "in").write_text(line("a", prompt=[1]), encoding=encoding)
    result = run(*TARE, "batch", ids_folder, tmp_path / "in", tmp_path / name, *flags)
    assert (result.returncode, cause in result.stderr) == (1, True)
    assert (tmp_path / "kept").read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} == {"in", "kept"}
