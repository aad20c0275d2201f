"""SmolLM2 behind llama.cpp's server, both fetched once into a cache folder."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from support.processes import eventually, free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dd-harness-tests"


@contextmanager
def llama_server(log, key):
    """Gives the base URL. The server refuses requests that lack `key`."""
    port = free_port()
    command = [_program(), "-m", _weights(), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--threads", "1", "--ctx-size", "512", "--parallel", "1", "--api-key", key]
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:

        def ready():
            assert process.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health").is_success

        try:
            eventually(ready, timeout=120)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _program():
    prefix = CACHE / "llama.cpp"
    if found := shutil.which("llama-server") or shutil.which("llama-server", path=prefix / "bin"):
        return found
    if not shutil.which("micromamba"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs llama-server or micromamba")
    install = ["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", "llama.cpp=*=cpu*"]
    subprocess.run(install, check=True)
    return prefix / "bin" / "llama-server"


def _weights():
    if not (path := CACHE / "smollm2-135m-instruct-f16.gguf").exists():
        from huggingface_hub import hf_hub_download

        names = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
        files = [Path(hf_hub_download(MODEL, name)) for name in names]
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        _convert(*(json.loads(file.read_bytes()) for file in files[:3]), files[3], partial)
        partial.replace(path)
    return path


def _convert(config, tokenizer, chat, weights, path):
    """The publisher's weights as GGUF. llama.cpp's own converter would need PyTorch."""
    import gguf

    out = gguf.GGUFWriter(path, "llama")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in tokens])
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in _tensors(weights):
        if heads := rotated.get(name.split(".")[-2]):  # llama.cpp interleaves each head's halves
            halves = tensor.reshape(heads, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        tensor = tensor.astype("float16") if tensor.ndim == 2 else tensor
        out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _tensors(path):
    """NumPy has no bfloat16, which is the upper half of a float32."""
    import numpy

    raw = numpy.memmap(path, mode="r")
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    for name, about in json.loads(raw[8:start].tobytes()).items():
        if name != "__metadata__":
            assert about["dtype"] == "BF16"
            halves = raw[start:][slice(*about["data_offsets"])].view("<u2")
            yield name, (halves.astype("uint32") << 16).view("float32").reshape(about["shape"])
