"""tare run: one answer, or a chat."""

import bisect
import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tare import _native, ranks
from tare.cli import flags, prefixes
from tare.cli.chat import chat, piped_lines
from tare.cli.output import describe_saving, say, write, write_json
from tare.errors import ContextError, TareError
from tare.llm.answer import Completion, Piece, follow
from tare.llm.api import LLM
from tare.llm.options import engine_options
from tare.llm.settings import EngineSettings, GenerationOptions
from tare.text.conversation.reply import ReplyFormat
from tare.text.images import image_part


@flags.with_engine_flags()
@flags.with_sampling_flags
def run(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or folder, or a GGUF file.")],
    prompt: Annotated[
        str | None, typer.Argument(help="Without it, a chat. - reads standard input.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    ids: Annotated[bool, typer.Option("--ids", help="Read and print token ids.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(
            help="A picture, shown before the first message. May be repeated.", metavar="FILE"
        ),
    ] = None,
    json: flags.Json = False,
    load_prefix: prefixes.Load = None,
    save_prefix: Annotated[
        Path | None, prefixes.option("Save the prompt's keys and values.", metavar="FILE")
    ] = None,
    prefix_profile: Annotated[prefixes.Profile, prefixes.option("How to code them.")] = "lossless",
    force: Annotated[bool, prefixes.option("Replace that file.", "--force")] = False,
    kv_floor: prefixes.Floor = "lossless",
    *,
    sampling: GenerationOptions,
    engine: EngineSettings,
) -> None:
    """Answer a prompt, or chat in the terminal."""
    if system is not None and (raw or ids):
        raise typer.BadParameter("a raw prompt has no system message", param_hint="--system")
    if image and (raw or ids or save_prefix):
        raise typer.BadParameter("a raw or saved prompt has no images", param_hint="--image")
    if save_prefix is not None and prompt is None:
        raise typer.BadParameter("there is no PROMPT to save", param_hint="--save-prefix")
    if save_prefix is not None and os.path.lexists(save_prefix) and not force:
        raise TareError(f"{save_prefix} already exists; --force replaces it")
    adapters = list(engine_options(**engine).lora)
    if len(adapters) > 1 or (adapters and (save_prefix or load_prefix)):
        raise typer.BadParameter("a run takes one, and then no saved prefix", param_hint="--lora")
    sampling["lora"] = next(iter(adapters), None)
    images = list(map(image_part, image or ()))
    if prompt == "-":
        prompt = "".join(piped_lines())
    if not ranks.lead_or_follow(model, engine):
        return
    if not (raw or ids):
        from tare.text.template import start_worker

        start_worker()
    llm = LLM(model, **engine)
    llm.require_task("generate")
    if images and not llm.takes_images:
        raise TareError(f"{model}: the model takes no images")
    if not (raw or ids or llm.chat_format.has_template or system is not None or images):
        say("tare: the model has no chat template, so it continues each prompt as it is")
        raw = True
    sampling["kv_floor"] = kv_floor
    session = Session(
        llm, sampling, raw=raw or ids, ids=ids, json=json, system=system, images=images
    )
    prefixes.load_all(llm, load_prefix, kv_floor)
    if save_prefix is not None and prompt is not None:
        tokens, _ = session.encode(prompt)
        saved = llm.save_prefix(tokens, save_prefix, profile=prefix_profile, overwrite=force)
        prefixes.report("saved", saved, save_prefix)
    if prompt is None:
        chat(session.answer, session.history.clear)
    elif session.answer(prompt).finish_reason == "cancelled":
        raise KeyboardInterrupt


@dataclasses.dataclass
class Session:
    """Prints answers, and remembers the conversation unless prompts are raw."""

    llm: LLM
    options: GenerationOptions
    raw: bool
    ids: bool
    json: bool
    system: str | None
    #: The parts that go before the next message's text.
    images: list[dict[str, object]] = dataclasses.field(default_factory=list)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def answer(self, prompt: str) -> Completion:
        """Ctrl-C ends the answer where it is."""
        tokens, reply = self.encode(prompt)
        notifier = _native.Notifier()
        answer = self.llm.submit(tokens, self.options, notifier, reply=reply)
        try:
            pieces = follow([answer], notifier)
            for piece in pieces if self.json else _showing_thoughts(pieces):
                if not self.json:
                    write("".join(f"{token} " for token in piece.tokens) if self.ids else piece)
        except KeyboardInterrupt:
            answer.cancel()
        finally:
            if not self.json:
                write("\n")
        completion = answer.completion()
        self.history += [self._question(prompt), completion.message]
        self.images = []
        self._report(completion)
        return completion

    def encode(self, prompt: str) -> tuple[Sequence[int], ReplyFormat | None]:
        if self.ids:
            if not re.fullmatch(r"[\s,\[]*(\d{1,9}([\s,\]]+|$))*", prompt, re.ASCII):
                raise TareError("with --ids, a prompt is numbers with spaces or commas between")
            return [int(number) for number in re.findall(r"\d+", prompt)], None
        if self.raw:
            return self.llm.tokenizer.encode(prompt, limit=self.llm.info.context), None

        system = [] if self.system is None else [_message("system", self.system)]
        context = self.llm.info.context
        full = context - min(self.options.get("max_tokens") or context, context // 4)

        def length_without(forgotten: int) -> int:
            messages = [*system, *self.history[forgotten:], self._question(prompt)]
            try:
                return len(self.llm.chat_format.encode(messages))
            except ContextError:
                return context

        # A prompt that is too long by itself will be refused, and must not cost the history.
        count = len(self.history)
        if count and length_without(0) > full and (least := length_without(count)) < context:
            # Forgetting loses the cached prefix, so half of the room is cleared at once.
            target, choices = least + max(full - least, 0) // 2, range(0, count + 1, 2)
            first = bisect.bisect_left(choices, True, key=lambda n: length_without(n) <= target)
            say(f"tare: the context is full; forgetting the {choices[first]} oldest messages")
            del self.history[: choices[first]]
        encoded = self.llm.chat_format.prompt([*system, *self.history, self._question(prompt)])
        return encoded.tokens, encoded.reply

    def _question(self, text: str) -> dict[str, Any]:
        return _message(
            "user", [*self.images, {"type": "text", "text": text}] if self.images else text
        )

    def _report(self, completion: Completion) -> None:
        info = self.llm.info
        if self.json:
            held = {"weight_bytes": info.weight_bytes, "dense_bytes": info.dense_bytes}
            write_json({**dataclasses.asdict(completion), **held, "device": info.device.name})
            return
        ending = {"length": " (the limit)", "cancelled": " (interrupted)"}
        drafts = f"{completion.accepted_tokens} of {completion.drafted_tokens} drafts accepted; "
        say(
            f"[{len(completion.tokens)} tokens{ending.get(completion.finish_reason, '')}, "
            f"{completion.tokens_per_second:.1f} tokens/s on {info.device_description}; "
            f"{drafts if completion.drafted_tokens else ''}"
            f"weights {describe_saving(info.weight_bytes, info.dense_bytes)}]"
        )


def _showing_thoughts(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """On stderr, so that stdout has only the answer."""
    is_thinking = False
    for piece in pieces:
        write(piece.reasoning, sys.stderr)
        is_thinking |= bool(piece.reasoning)
        if is_thinking and (piece or piece.finish_reason):
            write("\n\n", sys.stderr)
            is_thinking = False
        yield piece


def _message(role: str, content: object) -> dict[str, Any]:
    return {"role": role, "content": content}
