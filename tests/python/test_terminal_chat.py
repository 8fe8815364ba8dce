"""The chat of `tare run`, through a pseudo-terminal."""

import json
import os
import pty
import re
import select
import subprocess
from pathlib import Path

import pytest
from support import TARE, assistant, run, user
from test_ending import TIMEOUT, wait_until

import tare

FLAGS = ["--json", "--max-tokens=2", "--temperature=0", "--threads=1", "--device=cpu"]
CTRL_C, CTRL_D = "\x03", "\x04"
PROMPT, CONTINUATION = "\n> ", "... "


class Terminal:
    def __init__(self, folder):
        self.keyboard, device = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *TARE, "run", folder, *FLAGS],
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
            **dict.fromkeys(["stdin", "stdout", "stderr"], device),
        )
        os.close(device)

    def type(self, keys, until=PROMPT):
        """What appears, up to when the chat shows `until` and waits for a key."""
        os.write(self.keyboard, keys.encode())
        raw, shown = b"", ""
        while not shown.endswith(until):
            assert select.select([self.keyboard], [], [], TIMEOUT)[0], shown
            raw += os.read(self.keyboard, 4096)
            shown = re.sub(r"\x1b\[[?0-9]*[a-zA-Z]|\r", "", raw.decode(errors="replace"))
        stat = Path(f"/proc/{self.process.pid}/stat")
        wait_until(lambda: stat.read_text().rpartition(")")[2].split()[0] == "S")
        return shown

    def ask(self, keys):
        [line] = re.findall(r"^\{.*", self.type(keys), re.MULTILINE)
        return json.loads(line)

    def leave(self, keys):
        os.write(self.keyboard, keys.encode())
        return self.process.wait(TIMEOUT)


@pytest.fixture
def terminal(text_folder):
    terminal = Terminal(text_folder)
    try:
        assert "/help" in terminal.type("")
        yield terminal
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.keyboard)


@pytest.fixture
def length(text_folder):
    chat_format = tare.LLM(text_folder, device="cpu", threads=1).chat_format
    return lambda *messages: len(chat_format.encode(messages))


def test_commands_and_their_misspellings_never_reach_the_model(terminal, length):
    assert all(word in terminal.type("/help\n") for word in ("/clear", "/bye", '"""', "Ctrl-C"))
    assert "did you mean /clear?" in terminal.type("/claer\n")
    assert "/help lists them" in terminal.type("/show info\n")
    first = terminal.ask("/etc/hosts is what\n")
    history = [user("/etc/hosts is what"), assistant(first["text"])]
    assert first["prompt_tokens"] == length(history[0])
    assert terminal.ask("ab\n")["prompt_tokens"] == length(*history, user("ab"))
    terminal.type("/clear\n")
    assert terminal.ask('"""/bye"""\n')["prompt_tokens"] == length(user("/bye"))
    assert terminal.leave("/bye\n") == 0


def test_triple_quotes_hold_several_lines(terminal, length):
    for line in ['"""', "one", "", "/bye"]:
        terminal.type(f"{line}\n", CONTINUATION)
    assert terminal.ask('  two"""\n')["prompt_tokens"] == length(user("one\n\n/bye\n  two"))
    terminal.type('"""never sent\n', CONTINUATION)
    assert terminal.leave(CTRL_D) == 0


def test_ctrl_c_clears_what_is_typed_and_otherwise_leaves(terminal, length):
    terminal.type("half", "half")
    terminal.type(CTRL_C)
    terminal.type('"""one\n', CONTINUATION)
    terminal.type(CTRL_C)
    assert terminal.ask("ab\n")["prompt_tokens"] == length(user("ab"))
    assert terminal.leave(CTRL_C) == 130


def test_piped_lines_are_messages_whatever_they_start_with(text_folder, length):
    lines = ["/help", "/bye", "/claer", '"""', "ab"]
    result = run(*TARE, "run", text_folder, *FLAGS, input="\n/clear\n".join(lines))
    found = [json.loads(line)["prompt_tokens"] for line in result.stdout.splitlines()]
    assert found == [length(user(line)) for line in lines]
