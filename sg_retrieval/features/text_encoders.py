"""The text encoders of OWL-ViT and SigLIP, on ONNX Runtime and the CPU. They do not import PyTorch."""

import os
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from jaxtyping import Float32
from safetensors import safe_open
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from sg_retrieval.core.cancellation import check_cancelled
from sg_retrieval.features.export.sessions import WEIGHTS_FILE, load_session

MAX_BATCH_TOKENS = 512
MAX_THREAD_COUNT = 4


class _TextEncoder:
    """A transformer that is read out at the last token of each text."""

    tokenizer: Tokenizer

    def __init__(
        self, network: str, prefix: str, directory: Path, precision: str, thread_count: int | None
    ) -> None:
        thread_count = thread_count or min(os.process_cpu_count() or 1, MAX_THREAD_COUNT)
        self._session = load_session(network, directory, precision != "float32", thread_count)
        self._weights = safe_open(directory / WEIGHTS_FILE, "np")
        # The token embeddings stay memory-mapped, since a query reads only a few of their rows.
        self._token_embeddings = self._weights.get_slice(f"{prefix}.embeddings.token_embedding.weight")
        self._positions = self._weights.get_tensor(f"{prefix}.embeddings.position_embedding.weight")
        self.max_token_count = len(self._positions)
        self.width: int = self._session.get_outputs()[0].shape[-1]

    def _embed_batch(self, token_ids: Sequence[list[int]]) -> Float32[np.ndarray, "texts width"]:
        """Shorter texts are padded after their readout token, where a causal encoder does not attend."""
        lengths = np.array([len(ids) for ids in token_ids], np.int64)
        tokens = np.zeros((len(token_ids), lengths.max(), self._positions.shape[1]), np.float32)
        rows = {token: self._token_embeddings[token : token + 1][0] for token in set().union(*token_ids)}
        for text_tokens, ids in zip(tokens, token_ids, strict=True):
            text_tokens[: len(ids)] = [rows[token] for token in ids]
        tokens += self._positions[: lengths.max()]
        (vectors,) = self._session.run(None, {"tokens": tokens, "readout": lengths.reshape(-1, 1, 1) - 1})
        return vectors[:, 0]

    def embed(self, texts: Sequence[str]) -> Float32[np.ndarray, "texts width"]:
        """Return the unit vector of each of `texts`, truncated to `max_token_count`. This is thread-safe."""
        token_ids = [self.tokenizer.encode(text).ids for text in texts]
        order = sorted(range(len(texts)), key=lambda row: len(token_ids[row]))
        vectors = np.empty((len(texts), self.width), np.float32)
        for rows in batched(order, max(1, MAX_BATCH_TOKENS // self.max_token_count), strict=False):
            check_cancelled()
            vectors[list(rows)] = self._embed_batch([token_ids[row] for row in rows])
        return vectors


def _load_clip_tokenizer(directory: Path) -> Tokenizer:
    start, end = "<|startoftext|>", "<|endoftext|>"
    model = models.BPE.from_file(
        str(directory / "vocab.json"), str(directory / "merges.txt"), end_of_word_suffix="</w>", unk_token=end
    )
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    word_splitter = pre_tokenizers.Split(
        Regex(r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"), "removed", invert=True
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [word_splitter, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    special_tokens = [(token, tokenizer.token_to_id(token)) for token in (start, end)]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{start} $A {end}", special_tokens=special_tokens
    )
    return tokenizer


class PhraseEncoder(_TextEncoder):
    """OWL-ViT's text encoder, for phrases that describe one box. Any `precision` but float32 means int8."""

    def __init__(self, directory: Path, precision: str = "auto", thread_count: int | None = None) -> None:
        super().__init__("owlvit_text", "owlvit.text_model", directory, precision, thread_count)
        self.tokenizer = _load_clip_tokenizer(directory)
        self.tokenizer.enable_truncation(self.max_token_count)

    def load_text_to_box(self) -> Float32[np.ndarray, "width states+1"]:
        """Return the matrix that maps a phrase's vector to weights on a box's state and gain."""
        return np.column_stack(
            [self._weights.get_tensor(f"class_head.dense0.{part}") for part in ("weight", "bias")]
        )


class CaptionEncoder(_TextEncoder):
    """SigLIP's text encoder, for sentences that describe a photo. Any `precision` but float32 means int8."""

    def __init__(self, directory: Path, precision: str = "auto", thread_count: int | None = None) -> None:
        super().__init__("siglip_text", "text_model", directory, precision, thread_count)
        self.tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self.tokenizer.enable_truncation(self.max_token_count)
        # SigLIP was trained on captions padded to full length, and is read out at the last padding token.
        self.tokenizer.enable_padding(length=self.max_token_count, pad_id=self.tokenizer.token_to_id("</s>"))

    def count_tokens(self, text: str) -> int:
        """Return the number of tokens in `text` before truncation and padding, with the end token."""
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        return 1 + sum(sum(part.attention_mask) for part in (encoding, *encoding.overflowing))
