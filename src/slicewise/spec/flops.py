"""Model FLOPs: the arithmetic that a token needs, with no recomputation counted."""

from slicewise.spec.config import ModelConfig
from slicewise.spec.parameters import parameter_table


def flops_per_token(model: ModelConfig, seq_len: int, causal: bool = True) -> int:
    """6N + attention, forward and backward (PaLM, arXiv 2204.02311, appendix B).

    N has the output head, tied or not, and no embedding lookup. `causal` counts only the
    unmasked half of attention, as MaxText and Megatron do; PaLM counts all of it.
    """
    table = parameter_table(model)
    matrices = sum(parameter.size for parameter in table.values() if parameter.role == "matrix")
    attention = (6 if causal else 12) * model.layers * model.heads * model.head_dim * seq_len
    return 6 * (matrices + table["embedding"].size) + attention
