"""The linear layers of public models, with the sizes in their published configs."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..core.problem import ceil_div

# Servers pad a vocabulary to this. An odd one would flatter us: cuBLAS is slow on unaligned rows.
VOCABULARY_STEP = 64


class Layer(NamedTuple):
    """A weight of N x K."""

    n: int
    k: int
    split: Literal["n", "k"] | None = None  # the size that tensor parallelism divides

    def on_one_of(self, gpus: int) -> "Layer":
        return self._replace(
            n=self.n // gpus if self.split == "n" else self.n,
            k=self.k // gpus if self.split == "k" else self.k,
        )


def _attention(width: int, queries: int, keys: int) -> Iterator[Layer]:
    for outputs in (queries, keys, queries + 2 * keys):  # q; k or v; all three fused
        yield Layer(outputs, width, "n")
    yield Layer(width, queries, "k")


def _feed_forward(width: int, inner: int, gated: bool) -> Iterator[Layer]:
    yield Layer(inner, width, "n")
    if gated:
        yield Layer(2 * inner, width, "n")  # gate and up fused
    yield Layer(width, inner, "k")


def _head(width: int, vocabulary: int) -> Layer:
    return Layer(ceil_div(vocabulary, VOCABULARY_STEP) * VOCABULARY_STEP, width, "n")


def _decoder(width: int, queries: int, keys: int, inner: int, vocabulary: int) -> list[Layer]:
    """`queries` and `keys` are the widths of all heads together."""
    return [
        *_attention(width, queries, keys),
        *_feed_forward(width, inner, gated=True),
        _head(width, vocabulary),
    ]


def _classic(width: int, inner: int) -> list[Layer]:
    """The original transformer's block: a key for each query, and no gate."""
    return [*_attention(width, width, width), *_feed_forward(width, inner, gated=False)]


MODELS: dict[str, list[Layer]] = {
    "Llama 3.2 1B": _decoder(2048, 2048, 512, 8192, 128256),
    "Llama 3.2 3B": _decoder(3072, 3072, 1024, 8192, 128256),
    "Llama 3 8B": _decoder(4096, 4096, 1024, 14336, 128256),
    "Llama 3 70B": _decoder(8192, 8192, 1024, 28672, 128256),
    "Llama 2 7B": _decoder(4096, 4096, 4096, 11008, 32000),
    "Llama 2 13B": _decoder(5120, 5120, 5120, 13824, 32000),
    "Mistral 7B": _decoder(4096, 4096, 1024, 14336, 32000),
    "Mistral NeMo": _decoder(5120, 4096, 1024, 14336, 131072),
    "Mistral Small 3": _decoder(5120, 4096, 1024, 32768, 131072),
    "Qwen2.5 1.5B": _decoder(1536, 1536, 256, 8960, 151936),
    "Qwen2.5 7B": _decoder(3584, 3584, 512, 18944, 152064),
    "Qwen2.5 72B": _decoder(8192, 8192, 1024, 29568, 152064),
    "Qwen3 4B": _decoder(2560, 4096, 1024, 9728, 151936),
    "Qwen3 32B": _decoder(5120, 8192, 1024, 25600, 151936),
    "Gemma 2 2B": _decoder(2304, 2048, 1024, 9216, 256000),
    "Gemma 3 27B": _decoder(5376, 4096, 2048, 21504, 262208),
    "Phi-3 mini": _decoder(3072, 3072, 3072, 8192, 32064),
    "gpt-oss": _decoder(2880, 4096, 512, 2880, 201088),
    "DeepSeek-V3": [
        Layer(1536, 7168),  # latent attention: down to the queries' rank
        Layer(576, 7168),  # down to the keys' rank
        Layer(1536 + 576, 7168),  # both fused
        Layer(24576, 1536, "n"),  # up to the queries
        Layer(32768, 512, "n"),  # up to the keys and values
        Layer(7168, 16384, "k"),
        Layer(256, 7168),  # the router
        *_feed_forward(7168, 18432, gated=True),
        *_feed_forward(7168, 2048, gated=True),  # an expert
        _head(7168, 129280),
    ],
    "GPT-2 XL": [*_classic(1600, 6400), _head(1600, 50257)],
    "BERT base": [*_classic(768, 3072), _head(768, 30522)],
    "ViT-L": _classic(1024, 4096),
    "ViT-g": _classic(1408, 6144),
    "Whisper large-v3": [*_classic(1280, 5120), _head(1280, 51866)],
    "DiT-XL": [*_classic(1152, 4608), Layer(6 * 1152, 1152)],  # with adaLN's modulation
    "FLUX.1": [
        *_classic(3072, 12288),
        Layer(3 * 3072 + 12288, 3072, "n"),  # a single-stream block fuses attention and MLP
        Layer(3072, 3072 + 12288, "k"),
    ],
}
