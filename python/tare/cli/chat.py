"""The chat of `tare run`: its messages and commands, typed or piped."""

import contextlib
import difflib
import re
import sys
from collections.abc import Callable, Iterator

from tare.cli.output import say
from tare.core.files import describe_undecodable, require_no_nul
from tare.errors import TareError
from tare.llm.answer import Completion

_QUOTES = '"""'
_COMMANDS = ("/help", "/?", "/clear", "/bye", "/exit")
# A path, such as /etc/hosts, starts a message.
_COMMAND = re.compile(r"(/[A-Za-z?]*)( .*)?")
_HELP = '''\
  /clear        Forget the conversation.
  /bye, /exit   Leave. So does Ctrl-D.
  /help, /?     Show this.
  """           Begin a message of several lines, and end it.
  Ctrl-C        Stop an answer, or clear what you have typed. On an empty line, leave.'''


def chat(answer: Callable[[str], Completion], forget: Callable[[], None]) -> None:
    if not sys.stdin.isatty():
        for message in _piped_messages(forget):
            if answer(message).finish_reason == "cancelled":
                raise KeyboardInterrupt
        return
    for message in _typed_messages(forget):
        try:
            answer(message)
        except TareError as error:
            say(f"tare: {error}")


def piped_lines() -> Iterator[str]:
    from tare.text.tokenizer import MAX_TEXT_CHARACTERS

    left = MAX_TEXT_CHARACTERS
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stream:
            while line := stream.readline(left + 1):
                left -= len(line)
                if left < 0:
                    raise TareError(f"standard input has over {MAX_TEXT_CHARACTERS:,} characters")
                yield require_no_nul(line, "standard input")
    except UnicodeDecodeError as error:
        raise TareError(f"standard input: {describe_undecodable(error)}") from error


def _piped_messages(forget: Callable[[], None]) -> Iterator[str]:
    """A pipe's lines are data, so all but these two are messages, whatever they start with."""
    for line in piped_lines():
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            forget()
        elif line.strip():
            yield line.removesuffix("\n")


def _typed_messages(forget: Callable[[], None]) -> Iterator[str]:
    say("/help lists the commands, and /bye or Ctrl-D leaves.")
    for entry in _typed_entries():
        command = _COMMAND.fullmatch(entry.strip())
        if not command:
            if (message := _unquoted(entry)).strip():
                yield message
        elif command[0] in ("/bye", "/exit"):
            return
        elif command[0] == "/clear":
            forget()
            say("The conversation is forgotten.")
        elif command[0] in ("/help", "/?"):
            for line in _HELP.splitlines():
                say(line)
        else:
            close = difflib.get_close_matches(command[1].lower(), _COMMANDS, n=1)
            hint = f"did you mean {close[0]}?" if close else "/help lists them."
            say(f"tare: {command[0]} is not a command; {hint} To send it, put it in {_QUOTES}.")


def _typed_entries() -> Iterator[str]:
    """A line, or the lines from one that starts with triple quotes to one that ends with them."""
    half_typed: Callable[[], str] = str
    with contextlib.suppress(ImportError):
        import readline

        # Pasted lines then make one message.
        readline.parse_and_bind("set enable-bracketed-paste on")
        half_typed = readline.get_line_buffer
    while True:
        entry = ""
        try:
            entry = _input("\n> ")
            while _is_open(entry):
                entry += "\n" + _input("... ")
        except EOFError:
            say("")
            return
        except KeyboardInterrupt:
            say("")
            if not (entry or half_typed()):
                raise
        else:
            yield entry


def _input(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _is_open(entry: str) -> bool:
    text = entry.strip()
    return text.startswith(_QUOTES) and not text.removeprefix(_QUOTES).endswith(_QUOTES)


def _unquoted(entry: str) -> str:
    text = entry.strip()
    if not text.startswith(_QUOTES):
        return entry
    return text.removeprefix(_QUOTES).removesuffix(_QUOTES).strip("\n")
