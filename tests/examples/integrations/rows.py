"""Logits whose kept tokens are plain to see, with enough copies that every kept token is drawn."""

import numpy as np

WIDTH, COPIES = 64, 128
FIRST, SECOND, THIRD, FOURTH = 40, 3, 57, 21
PROBABILITIES = {FIRST: 0.4, SECOND: 0.3, THIRD: 0.2, FOURTH: 0.1}


def logits(rows=COPIES):
    values = np.full((rows, WIDTH), -40, np.float32)
    values[:, list(PROBABILITIES)] = np.log(list(PROBABILITIES.values()))
    return values


def drawn(token_ids):
    return set(np.asarray(token_ids).ravel().tolist())


def bitmask(rows, token_ids):
    allowed = np.isin(np.arange(WIDTH), token_ids)
    return np.tile(np.packbits(allowed, bitorder="little").view(np.int32), (rows, 1))
