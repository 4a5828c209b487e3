"""The small problems on which the kernels for a paged cache have their trials."""

import dataclasses
import math

import numpy as np

from jaxaclnn.attention import sample
from jaxaclnn.attention.paged.problem import Paging, Write
from jaxaclnn.attention.problem import Operands, Problem
from jaxaclnn.attention.xla.tiles import AttentionTiles
from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.dispatch.trials.samples import (
    Sampler,
    TileSize,
    filled,
    offsets_from,
    random,
    resized,
    shrunk,
    uniform,
)

_SEQUENCES = 4  # a token with a long context, one with nothing to do, a chunk, and another token
_PADDING = 3
_HEADS_UNIT = 32  # a TPU's kernel takes FP8 for multiples of so many key heads


def _shrink(
    tile: TileSize, problem: Problem, operands: Operands, paging: Paging
) -> tuple[Problem, Operands, Paging]:
    group = shrunk(operands.query.shape[1] // operands.key.shape[1], 16)
    key_heads = min(operands.key.shape[1], _HEADS_UNIT + operands.key.shape[1] % _HEADS_UNIT)
    heads, tokens = group * key_heads, tile.rows // group + 9
    size = shrunk(paging.page_size, tile.columns)
    most = max(ceil_div(2 * tile.columns + 9, size), ceil_div(tokens, size) + 1)
    pool, shared = (2 * most + 2) * size, operands.slopes is None or len(operands.slopes) == 1
    return (
        dataclasses.replace(
            problem,
            query_offsets=resized(problem.query_offsets, _SEQUENCES + 1),
            key_offsets=resized(problem.key_offsets, _SEQUENCES + 1),
            band=sample.narrowed(problem.band, tile.columns + 9),
            alibi_shift=resized(problem.alibi_shift, _SEQUENCES),
        ),
        Operands(
            resized(operands.query, tokens, heads, operands.query.shape[2]),
            resized(operands.key, pool, key_heads, operands.key.shape[2]),
            resized(operands.value, pool, key_heads, operands.value.shape[2]),
            slopes=resized(operands.slopes, 1 if shared else _SEQUENCES, heads),
            sinks=resized(operands.sinks, heads),
        ),
        Paging(
            resized(paging.table, _SEQUENCES, most),
            resized(paging.key_counts, _SEQUENCES),
            size,
            resized(paging.key_scale, key_heads),
            resized(paging.value_scale, key_heads),
        ),
    )


def _draw(
    rng: np.random.Generator, padded: bool, problem: Problem, operands: Operands, paging: Paging
) -> tuple[Problem, Operands, Paging]:
    tokens, size, most = len(operands.query), paging.page_size, paging.table.shape[1]
    queries = np.array([1, 0, tokens - 2 - _PADDING * padded, 1])
    keys = np.array([most * size - 1, 0, max(most * size // 2 + 1, queries[2]), min(size, 5)])
    in_use = np.arange(most) * size < keys[:, None]
    table = np.full(in_use.shape, -1)
    table[in_use] = rng.permutation(len(operands.key) // size)[: in_use.sum()]
    unused = np.ones(len(operands.key), bool)
    for pages, count in zip(table, keys, strict=True):
        unused[(pages[:, None] * size + np.arange(size)).ravel()[:count]] = False
    scales = (filled(x, 0.5 + uniform(rng, x)) for x in (paging.key_scale, paging.value_scale))
    padding = np.arange(tokens) >= queries.sum()
    return (
        dataclasses.replace(
            problem,
            query_offsets=offsets_from(queries),
            key_offsets=offsets_from(keys),
            window=filled(problem.window, [keys[0] // 2, 7]),
            alibi_shift=filled(problem.alibi_shift, keys - queries),
        ),
        Operands(
            random(rng, operands.query, sample.query_size(problem, operands), padding),
            random(rng, operands.key, unused=unused),
            random(rng, operands.value, unused=unused),
            **sample.draw_terms(rng, operands),
        ),
        Paging(filled(paging.table, table), filled(paging.key_counts, keys), size, *scales),
    )


def _shrink_write(tile: TileSize, write: Write) -> tuple[Write]:
    *layers, _, size, heads, width = write.pages.shape
    rows, size, heads = tile.rows + 9, shrunk(size, 16), shrunk(heads, 4)
    pages = resized(write.pages, *[2] * len(layers), ceil_div(2 * rows, size), size, heads, width)
    return (Write(pages, resized(write.rows, rows, heads, width), resized(write.slots, rows)),)


def _draw_write(rng: np.random.Generator, padded: bool, write: Write) -> tuple[Write]:
    pool, rows = math.prod(write.pages.shape[:-2]), len(write.rows)
    slots = np.append(rng.permutation(pool - 1)[: rows - 1], pool - 1)
    unused = np.arange(rows) >= rows - _PADDING * padded
    slots = filled(write.slots, np.where(unused, pool, slots))
    return (Write(random(rng, write.pages), random(rng, write.rows, unused=unused), slots),)


FORWARD = Sampler(_shrink, _draw, AttentionTiles(((32, 256),)), sample.rounding)
WRITE = Sampler(_shrink_write, _draw_write)
