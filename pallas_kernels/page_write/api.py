"""The entry point: checks the arguments, and calls the TPU kernel or XLA's scatter."""

from collections.abc import Sequence

from jaxtyping import Array, Int, Shaped

from pallas_kernels.checks import check_array
from pallas_kernels.tree_attention.backends import AttentionBackend


def has_write_kernel(backend: AttentionBackend | None) -> bool:
    """Whether an attention back end brings its own write."""
    return backend in ("tpu", "tpu_interpret")


def write_pages(
    layers: Sequence[Shaped[Array, "pages page_size _kv_width"]],
    pending: Sequence[Shaped[Array, "rows _kv_width"]],
    page: Int[Array, "rows"],
    offset: Int[Array, "rows"],
    *,
    backend: AttentionBackend | None = "reference",
) -> list[Shaped[Array, "pages page_size _kv_width"]]:
    """Each layer's pages, with its pending row i at `[page[i], offset[i]]`. Donated pages are written in place.

    Args:
        layers: the pages of each layer.
        pending: the rows of each layer.
        page: where each row goes. A row whose page is past the last is left out, whatever it holds. No row for
            another page may be written between two rows for one page.
        offset: its place in that page. Those of one page must rise from row to row.
        backend: that of the attention which reads these pages.

    Raises:
        ValueError: the arguments disagree.
    """
    if len(layers) != len(pending):
        raise ValueError(f"there are pages for {len(layers)} layers, but pending rows for {len(pending)}")
    if not layers:
        return []
    check_array("page", page, ["rows"], int)
    check_array("offset", offset, page.shape, int)
    for index, (pages, rows) in enumerate(zip(layers, pending, strict=True)):
        check_array(f"layers[{index}]", pages, [*layers[0].shape[:2], "kv_width"])
        check_array(f"pending[{index}]", rows, [len(page), pages.shape[2]])

    if not has_write_kernel(backend):
        return [pages.at[page, offset].set(rows, mode="drop") for pages, rows in zip(layers, pending, strict=True)]
    # Pallas takes a second to import, which a CPU run need not pay.
    from pallas_kernels.page_write import tpu

    return tpu.write(layers, pending, page, offset, interpret=backend == "tpu_interpret")
