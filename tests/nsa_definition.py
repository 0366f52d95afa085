"""Native Sparse Attention written out with whole score matrices and loops, sharing no code with the product."""

import torch


def softmax_over(logits, visible):
    """Rows that see nothing are zero."""
    visible = visible.expand_as(logits)
    return logits.masked_fill(~visible & visible.any(-1, keepdim=True), -torch.inf).softmax(-1) * visible


def per_query_head(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def logits_of(q, k, scale):
    return q @ per_query_head(k, q).mT * (scale or q.shape[3] ** -0.5)


def means(x, stride):
    pooled = [x[:, :, end - stride : end].mean(2, keepdim=True) for end in range(stride, x.shape[2] + 1, stride)]
    return torch.cat([x[:, :, :0], *pooled], 2)


class Definition:
    """Takes the product's arguments, in HND layout."""

    def __init__(self, **arguments):
        self.block_size, self.convention, self.is_causal, self.memory_tokens = 64, "fla", True, 0
        vars(self).update(arguments)
        self.stride = self.compress_stride or self.block_size
        self.q_cmp = self.q if self.q_cmp is None else self.q_cmp
        if self.k_cmp is None:
            self.k_cmp, self.v_cmp = means(self.k, self.stride), means(self.v, self.stride)
        self.position = torch.arange(self.q.shape[2], device=self.q.device)

    def __getattr__(self, absent_argument):
        return None

    def compressed(self):
        """The logits, and which of them are visible."""
        entry = torch.arange(self.k_cmp.shape[2], device=self.q.device) - self.memory_tokens
        last_token = (entry + 1) * self.stride - 1
        latest = self.position[:, None] - int(self.convention == "lucidrains")
        visible = (entry < 0) | (last_token <= (latest if self.is_causal else len(self.position) - 1))
        return logits_of(self.q_cmp, self.k_cmp, self.scale), visible.expand(len(self.position), -1)

    def worth(self):
        """Of each block to each query, (batch, key heads, tokens, blocks): -inf if barred, inf if forced."""
        logits, visible = self.compressed()
        own, entries = self.position // self.block_size, self.block_size // self.stride
        columns = []
        for block in range(int(own[-1]) + 1):
            span = slice(self.memory_tokens + block * entries, self.memory_tokens + (block + 1) * entries)
            if self.convention == "fla":
                worth = softmax_over(logits, visible)[..., span].sum(-1)
                worth[..., (own == block) | (own == block + 1) | (block == 0)] = torch.inf
                worth[..., (own < block) & self.is_causal] = -torch.inf
            else:
                worth = logits[..., span].mean(-1)
                worth[..., visible[:, span].sum(-1) < entries] = -torch.inf
                worth[..., (own == block) & (entries > 1)] = -torch.inf
            columns.append(worth.unflatten(1, (self.k.shape[1], -1)).mean(2))
        return torch.stack(columns, -1)

    def output(self, indices):
        """For complete lists of blocks: cut to their counts, and with the own block if it is appended."""
        logits, v = logits_of(self.q, self.k, self.scale), per_query_head(self.v, self.q)
        distance = self.position[:, None] - self.position
        allowed = (distance >= 0) | (not self.is_causal)
        listed, factor = torch.zeros_like(logits, dtype=torch.bool), torch.ones_like(logits)
        for place in range(indices.shape[3]):
            here = per_query_head(indices, self.q)[..., place, None] == self.position // self.block_size
            if self.block_scales is not None and place < self.block_scales.shape[3]:
                factor = per_query_head(self.block_scales, self.q)[..., place, None].where(here & ~listed, factor)
            listed = listed | here
        out = softmax_over(logits * factor, listed & allowed) @ v
        if self.g_slc is not None:
            out = out * self.g_slc[..., None]
        if self.g_cmp is not None:
            out = out + self.g_cmp[..., None] * (softmax_over(*self.compressed()) @ per_query_head(self.v_cmp, self.q))
        if self.g_swa is not None:
            out = out + self.g_swa[..., None] * (
                softmax_over(logits, allowed & (distance.abs() < self.window_size)) @ v
            )
        return out
