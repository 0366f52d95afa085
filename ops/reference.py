"""The definition of attention in plain float64 torch, and the error measure that the bounds refer to."""

import torch

from ..kernels.constants import ABSORBING_BIAS, HIDING_GAP

Window = int | tuple[int | None, int | None] | None

# Rows are taken in chunks of about this many scores, so that long sequences fit in memory.
CHUNK_SCORES = 2**25


def key_bias(
    q: torch.Tensor,
    k: torch.Tensor,
    rows: slice,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    kv_lens: torch.Tensor | None,
    q_lens: torch.Tensor | None,
    window: Window,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Every way of masking as one additive mask for the query `rows`: -inf where a key is hidden."""
    query = torch.arange(q.shape[2], device=q.device)[rows, None]
    key = torch.arange(k.shape[2], device=q.device)
    left, right = window if isinstance(window, tuple) else (window, window)
    right = 0 if is_causal else right
    visible = torch.ones(1, 1, 1, len(key), dtype=torch.bool, device=q.device)
    if left is not None:
        visible = visible & (key >= query - left)
    if right is not None:
        visible = visible & (key <= query + right)
    if kv_lens is not None:
        visible = visible & (key < torch.as_tensor(kv_lens, device=q.device).view(-1, 1, 1, 1))
    if q_lens is not None:
        visible = visible & (query < torch.as_tensor(q_lens, device=q.device).view(-1, 1, 1, 1))
    bias = torch.zeros((), dtype=dtype, device=q.device)
    if attn_mask is not None:
        if attn_mask.dim() > 1 and attn_mask.shape[-2] > 1:
            attn_mask = attn_mask[..., rows, :]
        if attn_mask.dtype == torch.bool:
            visible = visible & attn_mask
        else:
            bias = attn_mask.to(dtype)
    bias = torch.where(visible, bias, -torch.inf)
    return bias.masked_fill(bias.amax(-1, keepdim=True) - bias >= HIDING_GAP, -torch.inf)


def weigh_values(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention and its log-sum-exp in the inputs' dtype. Hidden keys are selected away, never multiplied by zero."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    hidden = bias == -torch.inf
    empty = hidden.all(-1, keepdim=True)
    q, k = q.masked_fill(empty, 0), k.masked_fill(hidden.all(-2)[..., None], 0)  # or their junk reaches gradients
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = torch.where(bias <= ABSORBING_BIAS, scores * 0, scores) + bias
    scores = scores.masked_fill(hidden, -torch.inf).masked_fill(empty, 0)
    finite = v.isfinite()
    out = scores.softmax(-1) @ v.masked_fill(~finite, 0)
    poisoned = (~hidden).to(v.dtype) @ (~finite).to(v.dtype) > 0
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(empty, -torch.inf)
    return out.masked_fill(empty, 0).masked_fill(poisoned, torch.nan), lse.squeeze(-1)


def attention_by_definition(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    kv_lens: torch.Tensor | None = None,
    q_lens: torch.Tensor | None = None,
    window: Window = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention over HND tensors and its log-sum-exp, computed in `dtype`."""
    k, v = k.to(dtype), v.to(dtype)
    step = max(1, CHUNK_SCORES // max(1, q.shape[0] * q.shape[1] * k.shape[2]))
    chunks = []
    for start in range(0, max(1, q.shape[2]), step):
        rows = slice(start, start + step)
        bias = key_bias(q, k, rows, attn_mask, is_causal, kv_lens, q_lens, window, dtype)
        chunks.append(weigh_values(q[:, :, rows].to(dtype), k, v, bias, scale))
    outs, lses = zip(*chunks, strict=True)
    return torch.cat(outs, 2), torch.cat(lses, 2)


def reference_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, attn_mask: torch.Tensor | None = None, **options: object
) -> torch.Tensor:
    """The float64 output of `attention_by_definition`."""
    return attention_by_definition(q, k, v, attn_mask, **options)[0]  # type: ignore[arg-type]


def head_errors(out: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Relative L2 error of each head of an HND output, as (batch, heads). Two all-zero heads differ by 0."""
    distance = (out.double() - reference).flatten(2).norm(dim=2)
    return torch.where(distance == 0, 0, distance / reference.flatten(2).norm(dim=2))
