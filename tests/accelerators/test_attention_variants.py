"""Real compiles of attention with caps, sinks, wide and odd heads and the 8-bit cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from forest_jax.aot.hlo import copies_of, kernel_calls
from forest_jax.forest.packing import pack_known
from pallas_kernels.page_write import write_pages
from pallas_kernels.tree_attention import backends, int8, tree_attention
from tests.accelerators.offline import needs_compilers
from tests.accelerators.test_compile import Shaped, check, compile_for

pytestmark = needs_compilers
BFLOAT16 = jnp.dtype("bfloat16")
# Rows, requests, heads, KV heads, head size, page size, and whether the cache is int8.
CASES = {
    "gpt-oss-int8": (32, 2, 64, 8, 64, 64, True),
    "small-pages-int8": (1, 1, 8, 2, 64, 16, True),
    "qwen-tree-int8": (8, 1, 32, 8, 128, 64, True),
    "gemma-prefill-int8": (1024, 1, 16, 8, 256, 64, True),
    "gemma-prefill": (1024, 1, 16, 8, 256, 64, False),
    "phi": (16, 1, 32, 32, 96, 64, False),
    "phi-small-pages": (16, 1, 32, 32, 96, 16, False),
    "phi-prefill-int8": (1024, 1, 32, 32, 96, 32, True),
    "gemma-4": (256, 4, 32, 4, 512, 64, False),
    "gemma-4-int8": (256, 4, 32, 4, 512, 64, True),
}


@pytest.mark.parametrize("target", ["tpu-v5e", "gpu-l4", "gpu-h100", "mosaic-l4", "mosaic-h100", "hopper-h100"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.exhaustive(
    "small-*", "qwen-*", "gemma-pre*", "phi-small*", "phi-pre*", "gemma-4-[!i]*", "*-hopper-*", "*-gpu-h100"
)
def test_they_compile_and_copy_no_cache(target, case):
    *_, head_dim, page_size, is_int8 = CASES[case]
    if reason := backends.unsupported(target.partition("-")[0], head_dim, page_size, BFLOAT16, is_int8=is_int8):
        pytest.skip(reason)
    check(target, compile_a_layer, *CASES[case])


def compile_a_layer(backend, chip, rows, requests, heads, kv_heads, head_dim, page_size, is_int8):
    def layout_of(table, length):
        return pack_known(table, length, length + 1, rows).attention_layout(table, length)

    def attend_and_write(pages, queries, pending, sinks, layout):
        pending = int8.quantize(pending, head_dim, backend) if is_int8 else pending
        mixed = tree_attention(queries, pending, pages, layout, window=128, soft_cap=50, sinks=sinks, backend=backend)
        page = jnp.where(jnp.isfinite(mixed[:, 0, 0]), layout.query_label, len(pages))
        return write_pages([pages], [pending], page, layout.query_position, backend=backend), mixed

    width = 2 * kv_heads * head_dim
    pages = Shaped((512, page_size, width), BFLOAT16)
    if is_int8:
        pages = Shaped((512, page_size, int8.row_width(kv_heads, head_dim, backend)), jnp.int8)
    arrays = Shaped((rows, heads, head_dim), BFLOAT16), Shaped((rows, width), BFLOAT16), Shaped((heads,), jnp.float32)
    layout = jax.eval_shape(layout_of, np.zeros((requests, 64), np.int32), np.zeros(requests, np.int32))
    program = compile_for(chip, attend_and_write, pages, *arrays, layout, donate_argnums=0)
    assert kernel_calls(program)["tree_attention"] == 1
    assert not copies_of(program, [pages])
