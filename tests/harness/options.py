"""Options that several topics use.

The kernels are compiled for each dtype, pair of head dims and set of options, so tests pass sizes
as traced arrays and draw on few sets of options.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from harness.calls import normal

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
KEY = np.array([0x243F6A88, 0x85A308D3], np.uint32)


def gpu(*values, id=None):
    """A case for the kernels alone: it probes their tiles, or is too slow for a CPU."""
    return pytest.param(*values, marks=pytest.mark.gpu, id=id)


def band(offset=0, left=INT_MAX, right=INT_MAX, queries=INT_MAX, keys=INT_MAX, B=2):
    """Any offset, window and lengths as one set of options."""
    return {
        "q_offset": np.full(B, offset, np.int32),
        "local_window_size": (np.int32(left), np.int32(right)),
        "query_seq_lengths": np.full(B, queries, np.int32),
        "key_value_seq_lengths": np.full(B, keys, np.int32),
    }


def dropout(rate=0.25, key=KEY):
    return {"dropout_rate": np.float32(rate), "dropout_key": key}


def documents(*rows):
    """Segment ids from each example's document lengths."""
    return np.array([np.repeat(np.arange(len(row)), row) for row in rows], np.int32)


def alibi(N):
    def mod(score, b, h, q_idx, kv_idx, slopes):
        return score - slopes[h] * jnp.abs(q_idx - kv_idx).astype(score.dtype)

    return Partial(mod, slopes=np.geomspace(0.25, 2**-8, N, dtype=np.float32))


def relative_table(N):
    def mod(score, b, h, q_idx, kv_idx, table):
        return score + table[h, jnp.clip((kv_idx - q_idx) // 3, -16, 15) + 16]

    return Partial(mod, table=normal(11, (N, 32)))


def prefix_lm(prefixes):
    def mod(b, h, q_idx, kv_idx, prefixes):
        return (kv_idx <= q_idx) | (kv_idx < jnp.asarray(prefixes)[b])

    return Partial(mod, prefixes=np.array(prefixes, np.int32))


def gated(shape, dtype):
    def epilogue(out, b, h, q_idx, d_idx, gate):
        return out * jax.nn.sigmoid(gate[b, q_idx, h, d_idx].astype(out.dtype))

    return Partial(epilogue, gate=normal(12, shape, dtype))


def ramp(call):
    """With q = 0 and v[j] = j, a row's output is the mean index of the keys that it sees."""
    index = np.arange(call.v.shape[-3])[:, None, None]
    return call.replace(q=0 * call.q, v=np.broadcast_to(index, call.v.shape).astype(call.v.dtype))


def filled(call, filler, real_queries, real_keys):
    """The call with `filler` in the padding of q, k, v and the output's cotangent."""

    def fill(array, real):
        return np.where(real[..., None, None], array, np.array(filler, array.dtype))

    return call.replace(
        q=fill(call.q, real_queries),
        k=fill(call.k, real_keys),
        v=fill(call.v, real_keys),
        out_cotangent=fill(call.out_cotangent, real_queries),
    )
