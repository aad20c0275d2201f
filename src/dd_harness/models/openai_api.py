"""OpenAI's chat completions, which Ollama, llama.cpp, vLLM and many providers serve."""

from dd_harness.models.endpoint import Api
from dd_harness.models.options import TargetEntry
from dd_harness.models.request import ChatRequest
from dd_sdk.documents import Json


def body(entry: TargetEntry, request: ChatRequest) -> Json:
    sent = {**request.params, "model": entry.model or entry.name, "messages": request.conversation}
    sent[entry.max_tokens_field] = request.max_tokens
    if request.stream:
        sent |= {"stream": True, "stream_options": {"include_usage": True}}
    return sent


OPENAI = Api("/chat/completions", {}, body, completion=dict, chunks=lambda: dict)
