"""Model FLOPs: the arithmetic that a token needs, with no recomputation counted."""

from slicewise.spec.config import LoraConfig
from slicewise.spec.model import ModelConfig
from slicewise.spec.parameters import active_parameters, adapter_table


def flops_per_token(
    model: ModelConfig, seq_len: int, causal: bool = True, lora: LoraConfig | None = None
) -> int:
    """6N + attention, forward and backward (PaLM, arXiv 2204.02311, appendix B).

    N has the active experts and the output head, tied or not, and no embedding lookup. `causal`
    counts only what the mask leaves of attention, as MaxText and Megatron do; PaLM counts all of
    it. A frozen matrix needs no gradient of its own, and so 4 FLOPs for each parameter.
    """
    matrices = (
        active_parameters(model, "matrix", "expert", "router") + model.vocab_size * model.width
    )
    windows = [min(window or seq_len, seq_len) for window in model.windows]
    keys = sum(w - w * w / (2 * seq_len) if causal else seq_len for w in windows)
    attention = round(12 * model.heads * model.head_dim * keys)
    if lora and lora.rank:
        adapters = sum(parameter.size for parameter in adapter_table(model, lora).values())
        return 4 * matrices + 6 * adapters + attention
    return 6 * matrices + attention
