"""A model that is a Python callable in the harness's own process."""

import asyncio
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from copy import deepcopy
from pathlib import Path
from typing import Any

from dd_harness import outbound
from dd_harness.config import Mistake
from dd_harness.errors import Refused
from dd_harness.models import openai_api
from dd_harness.models.options import TargetEntry
from dd_harness.models.reply import Reply, as_nonsense
from dd_harness.models.request import ChatRequest
from dd_sdk.documents import Json

THREADS = 4
"""Its own, so that a function which hangs takes none that the ledger needs."""

_END = object()


class Function:
    def __init__(self, entry: TargetEntry, folder: Path) -> None:
        self._entry = entry
        self._function = _load(entry.callable or "", folder)
        self._threads = ThreadPoolExecutor(THREADS, f"model-{entry.name}")

    async def ask(self, request: ChatRequest, reply: Reply, deadline: float) -> None:
        reply.attempts += 1
        texts, size, cap = [], 0, self._entry.max_reply_bytes
        async with aclosing(self._output(deepcopy(openai_api.body(self._entry, request)))) as given:
            async for item in given:
                with as_nonsense():
                    if isinstance(item, dict):
                        return reply.whole(item)
                    if (size := size + len(item.encode()) + 1) > cap:
                        raise outbound.TooLarge(cap)
                    if request.stream:
                        reply.piece({"choices": [{"delta": {"content": item}}]})
                    else:
                        texts.append(item)
        if not reply.begun:
            reply.whole({"choices": [{"message": {"content": "".join(texts)}}]})
        return None

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _output(self, body: Json) -> AsyncGenerator[Any, None]:
        in_thread = asyncio.get_running_loop().run_in_executor
        try:
            result = await in_thread(self._threads, self._function, body)
            if inspect.isawaitable(result):
                result = await result
            if isinstance(result, AsyncGenerator):
                async with aclosing(result):
                    async for item in result:
                        yield item
                        await asyncio.sleep(0)  # so that the deadline can end one that never waits
            elif isinstance(result, Iterator):
                while (item := await in_thread(self._threads, next, result, _END)) is not _END:
                    yield item
            else:
                yield result
        except (Exception, SystemExit) as error:
            # Its message may hold a key of the function's own, which nothing here could remove.
            raise Refused("model-error", f"it raised {type(error).__name__}") from None


def _load(reference: str, folder: Path) -> Callable[[Json], Any]:
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise Mistake(f"callable is {reference!r}; write file.py:function or module:function")
    try:
        if place.endswith(".py"):
            found = getattr(_module(folder / place), name)
        else:
            found = pkgutil.resolve_name(reference)
    except Exception as error:
        raise Mistake(f"{reference} cannot be loaded ({type(error).__name__}: {error})") from None
    if not callable(found):
        raise Mistake(f"{reference} is not callable; name a function")
    function: Callable[[Json], Any] = found
    return function


def _module(path: Path) -> object:
    spec = importlib.util.spec_from_file_location(f"_dd_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
