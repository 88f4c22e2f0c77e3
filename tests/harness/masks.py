"""Which scores are visible and which survive dropout, in NumPy integers that cannot overflow."""

import numpy as np


def threefry(key, first, second):
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on arrays of uint32 counters."""
    keys = [int(key[0]), int(key[1]), int(key[0]) ^ int(key[1]) ^ 0x1BD11BDA]
    x, y = first + np.uint32(keys[0]), second + np.uint32(keys[1])
    for block in range(1, 6):
        for bits in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            x = x + y
            y = (y << bits | y >> (32 - bits)) ^ x
        x = x + np.uint32(keys[block % 3])
        y = y + np.uint32((keys[(block + 1) % 3] + block) % 2**32)
    return x, y


def keep_mask(key, rate, shape, q_offset=0, shared=False):
    """The dropout mask, from its definition. `shape` is (B, N, T, S)."""
    B, N, T, S = shape
    stream = (np.arange(B * N) * (not shared)).reshape(B, N, 1, 1).astype(np.uint32)
    position = np.arange(T)[:, None] + _per_example(q_offset)
    query_words, _ = threefry(key, stream, position.astype(np.uint32))
    _, key_words = threefry(key, stream, np.arange(S, dtype=np.uint32))
    return (query_words | 1) * (key_words | 1) >= round(float(np.float32(rate)) * 2**32)


def indices(shape, q_offset=0):
    """The (b, h, q_idx, kv_idx) that a mod sees, broadcasting to `shape`."""
    b, h, row, column = np.ix_(*map(np.arange, shape))
    return [index.astype(np.int32) for index in (b, h, row + _per_example(q_offset), column)]


def real_tokens(options, B, T, S):
    """Whether each query, (B, T), and each key, (B, S), is other than padding."""
    sides = []
    for side, (name, size) in enumerate([("query_seq_lengths", T), ("key_value_seq_lengths", S)]):
        real = np.broadcast_to(
            np.arange(size) < np.reshape(options.get(name, size), (-1, 1)), (B, size)
        )
        if "pad_segment_id" in options:
            real = real & (_segment_ids(options)[side] != options["pad_segment_id"])
        sides.append(real)
    return sides


def visible_scores(options, shape):
    """Leaves `mask` and `mask_mod` to the caller."""
    B, _, T, S = shape
    real_query, real_key = real_tokens(options, B, T, S)
    visible = real_query[:, None, :, None] & real_key[:, None, None, :]
    ahead = np.arange(S) - np.arange(T)[:, None] - _per_example(options.get("q_offset", 0))
    window = options.get("local_window_size")
    left, right = window if isinstance(window, tuple) else (window, window)
    if options.get("is_causal"):
        visible = visible & (ahead <= 0)
    if left is not None:
        visible = visible & (-ahead <= left)
    if right is not None:
        visible = visible & (ahead <= right)
    if "segment_ids" in options:
        query_ids, key_ids = _segment_ids(options)
        visible = visible & (query_ids[:, None, :, None] == key_ids[:, None, None, :])
    return np.broadcast_to(visible, shape)


def _segment_ids(options):
    ids = options["segment_ids"]
    return [x.reshape(-1, x.shape[-1]) for x in (ids if isinstance(ids, tuple) else (ids, ids))]


def _per_example(number):
    return np.asarray(number, np.int64).reshape(-1, 1, 1, 1)
