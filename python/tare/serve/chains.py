"""/v1/chains: several chats and completions, whose prompts hold each other's answers."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial

from aiohttp import web

from tare.answer import Answer
from tare.chain import Call, Chain, blaming, fill
from tare.serve import respond
from tare.serve.chat import ChatTask
from tare.serve.completions import CompletionTask
from tare.serve.errors import ApiError
from tare.serve.feed import Feed
from tare.serve.fields import Fields
from tare.serve.service import Service
from tare.serve.task import Json, Task, read_streaming


class ChainTask:
    def __init__(self, service: Service, fields: Fields) -> None:
        self._service = service
        self._model_name = service.model.name_in(fields)
        self.stream, self._include_usage = read_streaming(fields)
        calls = fields.need("calls", dict)
        fields.finish()
        self._chain = Chain(calls, self._encode, self._submit)
        self._tasks = {name: self._read_call(name, call) for name, call in calls.items()}
        self._beginnings = {name: self._chain.prompt(name) for name in self._chain.order}

    def start(self, feed: Feed) -> None:
        feed.reserve(len(self._tasks))
        for name, prompt in self._beginnings.items():
            self._extend(name, prompt, feed)

    async def chunks(self, feed: Feed) -> AsyncIterator[Json]:
        names = {task.choices[0]: name for name, task in self._tasks.items()}
        async for choice, piece in feed.pieces():
            name, part = names[choice], choice.add(piece)
            if part is None:
                continue
            task, finished = self._tasks[name], piece.finish_reason is not None
            for reader in self._chain.hear(name, choice.text_in(part), finished=finished):
                prompt = await asyncio.get_running_loop().run_in_executor(
                    self._service.readers, self._chain.prompt, reader
                )
                self._extend(reader, prompt, feed)
            yield {"call": name, **task.chunk([part])}
            if finished and self._include_usage:
                yield {"call": name, **task.chunk([]), "usage": task.usage()}

    def whole(self) -> Json:
        results = {name: task.whole() for name, task in self._tasks.items()}
        return {"object": "chain", "model": self._model_name, "results": results}

    def _read_call(self, name: str, call: Call) -> Task:
        with blaming(name):
            kind = CompletionTask if "prompt" in call else ChatTask
            body = {"model": self._model_name, **fill(call, lambda _: "")}
            task = kind(self._service.model, Fields(body))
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
        notifier = self._service.notifier
        return self._tasks[name].submit(0, prompt, notifier, watched=True, is_open=is_open)

    def _extend(self, name: str, prompt: Sequence[int], feed: Feed) -> None:
        before = self._chain.answers.get(name)
        self._chain.extend(name, prompt)
        if self._chain.answers[name] is not before:
            if before is not None:
                feed.drop(before.id)
            feed.follow(self._tasks[name].choices[0])


async def answer(request: web.Request, service: Service) -> web.StreamResponse:
    with respond.admit(request, service) as feed:
        task = await respond.read(request, service, partial(ChainTask, service))
        task.start(feed)
        if task.stream:
            return await respond.stream(request, task.chunks(feed))
        return await respond.gather(task.chunks(feed), task.whole)
