"""Tree speculation in a serving stack that has its own model, cache, loop, `jit` and mesh.

The model is a small random transformer, split by head over all devices. Only `grow`, `pack`, `accept` and
`tree_attention` are ours. On a CPU, `JAX_NUM_CPU_DEVICES=2` gives it a mesh of two.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from forest_jax import Forest, Pool, accept, grow, pack
from pallas_kernels.tree_attention import TreeLayout, interleave_kv, tree_attention

VOCAB, WIDTH, HEADS, HEAD_DIM, LAYERS = 50, 64, 8, 64, 2
PAGE_SIZE, CONTEXT = 16, 64


class Weights(NamedTuple):
    token: jax.Array
    position: jax.Array
    qkv: jax.Array
    out: jax.Array
    head: jax.Array


def random_weights() -> Weights:
    def normal(scale: float, *shape: int) -> jax.Array:
        return jnp.asarray(np.random.default_rng(shape).normal(0, scale, shape), jnp.float32)

    return Weights(
        token=normal(1, VOCAB, WIDTH),
        position=normal(0.2, CONTEXT, WIDTH),
        qkv=normal(0.12, LAYERS, 3, WIDTH, HEADS, HEAD_DIM),
        out=normal(0.02, LAYERS, HEADS, HEAD_DIM, WIDTH),
        head=normal(0.3, WIDTH, VOCAB),
    )


def forward(weights: Weights, pages: jax.Array, forest: Forest, layout: TreeLayout) -> tuple[jax.Array, jax.Array]:
    """One device's heads. It returns the rows' keys and values, and writes none."""
    x, pending = weights.token[forest.token] + weights.position[forest.position], []
    for layer in range(LAYERS):
        queries, keys, values = jnp.einsum("rw,pwhd->prhd", x, weights.qkv[layer], precision="highest")
        pending.append(interleave_kv(keys, values))
        mixed = tree_attention(queries, pending[-1], pages[layer], layout)
        x += jax.lax.psum(jnp.einsum("rhd,hdw->rw", mixed, weights.out[layer], precision="highest"), "heads")
    return jnp.dot(x, weights.head, precision="highest"), jnp.stack(pending)


def draft(weights: Weights, anchor: jax.Array) -> Pool:
    """The model without its layers offers three tokens, and three after each of those."""
    edges = jax.nn.log_softmax(weights.token @ weights.head)
    first_priority, first = jax.lax.top_k(edges[anchor], 3)
    second_priority, second = jax.lax.top_k(first_priority[..., None] + edges[first], 3)
    token = jnp.hstack([first, second.reshape(-1, 9)])
    parent = jnp.broadcast_to(jnp.arange(12) // 3 - 1, token.shape)
    return Pool(token, parent, jnp.hstack([first_priority, second_priority.reshape(-1, 9)]), max_depth=2)


@functools.partial(jax.jit, static_argnames=("mesh", "budget"), donate_argnames="pages")
def one_round(
    weights: Weights, pages: jax.Array, anchor: jax.Array, cached: jax.Array, room: jax.Array, mesh: Mesh, budget: int
) -> tuple[jax.Array, jax.Array]:
    """A request with `room` -1 has ended, and gets no rows."""
    pool, requests = draft(weights, anchor), len(anchor)
    forest = pack(pool, grow(pool, budget, room), anchor, jnp.where(room < 0, -1, cached), rows=requests + budget)

    page_table = jnp.arange(pages.shape[1]).reshape(requests, -1)
    by_head = Weights(P(), P(), P(None, None, None, "heads"), P(None, "heads"), P())
    logits, pending = jax.shard_map(
        forward,
        mesh=mesh,
        in_specs=(by_head, P(None, None, None, "heads"), P(), P()),
        out_specs=(P(), P(None, None, "heads")),
    )(weights, pages, forest, forest.attention_layout(page_table, cached))

    # Sample here, and mask each row's logits by its own path if you constrain the output.
    accepted = accept(forest, logits.argmax(1))
    page = jnp.where(accepted.keep, page_table[forest.request, forest.position // PAGE_SIZE], pages.shape[1])
    return pages.at[:, page, forest.position % PAGE_SIZE].set(pending, mode="drop"), accepted.tokens


def generate(first_tokens: list[int], length: int, mesh: Mesh, budget: int) -> tuple[list[list[int]], int]:
    """The texts, and the rounds that they took."""
    weights, texts, rounds = random_weights(), [[token] for token in first_tokens], 0
    shape = (LAYERS, len(texts) * CONTEXT // PAGE_SIZE, PAGE_SIZE, 2 * HEADS * HEAD_DIM)
    pages = jnp.zeros(shape, device=jax.NamedSharding(mesh, P(None, None, None, "heads")))
    while any(len(text) < length for text in texts):
        anchor, cached = np.array([(text[-1], len(text) - 1) for text in texts], np.int32).T
        pages, tokens = one_round(weights, pages, anchor, cached, length - cached - 2, mesh, budget)
        for text, new in zip(texts, np.asarray(tokens), strict=True):
            text += new[new >= 0].tolist()
        rounds += 1
    return texts, rounds


if __name__ == "__main__":
    devices = Mesh(np.array(jax.devices()[:HEADS]), ("heads",))
    for nodes in (0, 18):
        outputs, taken = generate([1, 2, 3], 40, devices, nodes)
        print(f"budget {nodes}: {taken} rounds, first text {outputs[0][:12]}")
