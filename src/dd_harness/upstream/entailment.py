"""The claims model: a Hugging Face classifier that says whether a passage entails a sentence."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from dd_harness.base.errors import HarnessError

log = logging.getLogger(__name__)

DEFAULT_MODEL = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
TIMEOUT_S = 30.0
MAX_WAITING = 2000
"""Pairs, of all runs together. A run that finds no room gets no scores."""
MAX_TOKENS = 512
BATCH_TOKENS = 1024
"""With padding. It bounds the memory of one step, and how long other runs wait for their turn."""

_ENTAILS = re.compile(r"entail(?:ment|ed|s)?|support(?:ed|s)?|consistent|grounded|factual", re.I)
_FILES = ["*.json", "*.safetensors", "*.model", "*.txt"]


def require_libraries() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise HarnessError(
            "claims_model is set, but its libraries are not installed",
            "run: pip install 'dd-harness[claims]'",
        )


class Entailment:
    """Loading takes seconds, and may download the model, so make one at start-up."""

    def __init__(self, model: str, *, threads: int | None = None) -> None:
        require_libraries()
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        if threads:
            torch.set_num_threads(threads)
        self.name = DEFAULT_MODEL if model == "default" else model
        try:
            folder = _folder(self.name)
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._label = _entailment_label(self.name, config.id2label)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
            self._model = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            ).eval()
        except HarnessError:
            raise
        except Exception as error:  # the hub, the tokenizers and safetensors each have their own
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise HarnessError(
                f"claims_model {self.name!r} cannot be loaded ({cause})",
                "give the hub id or the folder of a classifier with safetensors weights",
            ) from None
        self.digest = _digest(folder)
        """Of the weights, the configuration and the tokenizer."""
        self._longest = min(MAX_TOKENS, self._tokenizer.model_max_length)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="claims-model")
        self._waiting = 0

    async def score(
        self, pairs: Mapping[str, tuple[str, str]], timeout_s: float = TIMEOUT_S
    ) -> dict[str, float]:
        """The probability that each passage entails its sentence, by the pair's key.

        A pair is left out if there was no room or no time for it, if its sentence is too long, or
        if the model failed. Runs take turns, a batch each.
        """
        keys = list(pairs)[: MAX_WAITING - self._waiting]
        self._waiting += len(keys)
        scores: dict[str, float] = {}
        loop = asyncio.get_running_loop()
        left = sorted(keys, key=lambda key: sum(map(len, pairs[key])))  # so that little is padding
        try:
            async with asyncio.timeout(timeout_s):
                while left:
                    some = [pairs[key] for key in left[:32]]
                    batch = await loop.run_in_executor(self._worker, self._batch, some)
                    scores |= {k: p for k, p in zip(left, batch, strict=False) if p is not None}
                    del left[: len(batch)]
        except TimeoutError:
            log.warning("the claims model had no time for %d of %d pairs", len(left), len(keys))
        except Exception:
            log.exception("the claims model failed")
        finally:
            self._waiting -= len(keys)
        return scores

    def _batch(self, pairs: list[tuple[str, str]]) -> list[float | None]:
        """Scores as many of the first pairs as make one batch."""
        import torch

        def fits(pair: tuple[str, str]) -> bool:
            """A passage may be cut to fit the model, but never a sentence."""
            return bool(len(self._tokenizer.tokenize(pair[1])) <= self._longest * 3 // 4)

        if not (pairs := list(takewhile(fits, pairs))):
            return [None]
        passages, sentences = map(list, zip(*pairs, strict=True))
        encoded = self._tokenizer(
            passages, sentences, truncation="only_first", max_length=self._longest
        )
        sizes, count = [len(ids) for ids in encoded["input_ids"]], 1
        while count < len(sizes) and max(sizes[: count + 1]) * (count + 1) <= BATCH_TOKENS:
            count += 1
        taken = {name: rows[:count] for name, rows in encoded.items()}
        with torch.inference_mode():
            logits = self._model(**self._tokenizer.pad(taken, return_tensors="pt")).logits
        return [float(f"{p:.4g}") for p in logits.softmax(-1)[:, self._label].tolist()]

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)


def _folder(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if model.startswith(("/", ".", "~")):
        raise FileNotFoundError("there is no such folder")
    return Path(snapshot_download(model, allow_patterns=_FILES, ignore_patterns=["*/*"]))


def _entailment_label(model: str, labels: Mapping[int, str]) -> int:
    found = [int(at) for at, label in labels.items() if _ENTAILS.fullmatch(label)]
    if len(found) != 1 or len(labels) not in (2, 3):
        raise HarnessError(
            f"claims_model {model!r} has the labels {', '.join(list(labels.values())[:5])}",
            "it needs two or three, one of them named entailment in its config.json",
        )
    return found[0]


def _digest(folder: Path) -> str:
    whole = hashlib.sha256()
    for path in sorted(path for pattern in _FILES for path in folder.glob(pattern)):
        with path.open("rb") as file:
            whole.update(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  ".encode())
        whole.update(f"{path.name}\n".encode())
    return f"sha256:{whole.hexdigest()}"
