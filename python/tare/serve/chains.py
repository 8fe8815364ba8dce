"""/v1/chains: several chats and completions, whose prompts hold each other's answers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from tare import _native
from tare.llm.answer import Answer, Piece
from tare.llm.calls import Call
from tare.llm.chain import Chain, blaming, fill
from tare.serve.body import read_as
from tare.serve.chat import ChatTask
from tare.serve.completions import CompletionTask
from tare.serve.errors import ApiError
from tare.serve.model import Models
from tare.serve.requests import ChainRequest, ChatRequest, CompletionRequest, Json
from tare.serve.responders import ChoiceResponder, Plan
from tare.serve.task import Choice, Task


class ChainResponder(ChoiceResponder):
    def __init__(self, models: Models, asked: ChainRequest) -> None:
        super().__init__()
        self._models, self._model_name = models, models.find(asked.model, "generate").name
        self._include_usage, self._priority = asked.includes_usage, asked.urgency
        stream, calls = asked.stream, asked.calls
        self.plan = Plan(stream, len(calls), is_one_group=False)
        self._chain = Chain(calls, self._encode, self._submit)
        self._tasks = {name: self._read_call(name, call) for name, call in calls.items()}
        self._beginnings = {name: self._chain.prompt(name) for name in self._chain.order}

    def start(self, notifier: _native.Notifier) -> Iterator[None]:
        self._notifier = notifier
        for name, prompt in self._beginnings.items():
            self._chain.extend(name, prompt)
            yield

    def on_piece(self, choice: Choice, piece: Piece) -> Iterable[Json]:
        name, part = self.names[choice.answer.id], choice.add(piece)
        if part is None:
            return ()
        task, finished = self._tasks[name], piece.finish_reason is not None
        for reader in self._chain.add_text(name, choice.text_in(part), finished=finished):
            self._chain.extend(reader, self._chain.prompt(reader))
        chunks = [task.chunk([part])]
        if finished and self._include_usage:
            chunks.append(task.chunk([]) | {"usage": task.usage()})
        return [{"call": name, **chunk} for chunk in chunks]

    def whole(self) -> Json:
        results = {name: task.whole() for name, task in self._tasks.items()}
        return {"object": "chain", "model": self._model_name, "results": results}

    def _read_call(self, name: str, call: Call) -> Task:
        with blaming(name):
            body = {
                "model": self._model_name,
                "priority": self._priority,
                **fill(call, lambda _: ""),
            }
            asked = read_as(CompletionRequest if "prompt" in call else ChatRequest, body)
            model = self._models.find(asked.model, "generate")
            task = (
                ChatTask(model, asked)
                if isinstance(asked, ChatRequest)
                else CompletionTask(model, cast(CompletionRequest, asked))
            )
            if len(task.choices) != 1:
                raise ApiError("a call in a chain has one prompt and one answer", "n")
            for field in ("echo", "stream"):
                if call.get(field):
                    raise ApiError(f"{field} is not supported in a call of a chain", field)
            return task

    def _encode(self, name: str, call: Call) -> Sequence[int]:
        task = self._tasks[name]
        # `fill` has made a string of any prompt that holds answers.
        is_fixed = not isinstance(call.get("prompt", ""), str)
        return task.prompts[0] if is_fixed else task.encode(call)

    def _submit(self, name: str, prompt: Sequence[int], is_open: bool) -> Answer:
        if before := self._chain.answers.get(name):
            del self.running[before.id], self.choices[before.id], self.names[before.id]
        task = self._tasks[name]
        answer = task.submit(0, prompt, self._notifier, watched=True, is_open=is_open)
        self.follow(task.choices[0])
        self.names[answer.id] = name
        return answer
