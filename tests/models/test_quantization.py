"""Quantised weights: those that come so, and those that are rounded as they load."""

import json
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh

from forest_jax import Engine, InputError, load_model
from forest_jax.config.schema import parse
from forest_jax.config.sections import EngineConfig
from forest_jax.engine.executor.state import size_in_bytes
from forest_jax.engine.setup import make_loader
from forest_jax.models.loading.tensors import list_tensors
from forest_jax.models.loading.weights import Part, WeightSpec
from forest_jax.models.model import inspect_model
from forest_jax.models.quantization import quantized
from forest_jax.models.quantization.rounding import TARGET_RECIPES, quantize
from forest_jax.models.quantization.schemes import parse_schemes
from pallas_kernels.quantized_matmul.format import dequantize
from tests.models.quantized_checkpoints import FP4_VALUES, SCHEMES, gptq, quantise
from tests.random_models import CONFIGS, random_tensors, write_model
from tests.tiny import random_prompts, token_ids, tokens_per_round

HYBRID = CONFIGS["hybrid"] | {"moe_intermediate_size": 16}
SECTIONS = {"sampling": {"max_tokens": 12, "logprobs": 0}, "engine": {"max_concurrency": 2, "max_context": 48}}
PROMPTS = random_prompts(2, vocab=99)


def is_quantised(name):
    """As in Qwen's releases, the small gates stay in 16 bits, though they are multiplied with a quantised matrix."""
    return "proj" in name and "in_proj_ba" not in name


def write_pair(folder, scheme, config=HYBRID):
    options, write = SCHEMES[scheme]
    stored, meant = quantise(random_tensors(config), write, is_quantised)
    return write_model(folder / "a", config | {"quantization_config": options}, stored), meant


def mesh_of(tensor):
    return Mesh(np.array(jax.devices("cpu")[:tensor]), ("tensor",))


def assert_same_answers(first, second):
    ours, theirs = (Engine(model, SECTIONS).generate(PROMPTS) for model in (first, second))
    assert token_ids(ours) == token_ids(theirs)
    scores = [[entry.logprob for result in results for entry in result.logprobs] for results in (ours, theirs)]
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_stored_weights_mean_what_their_format_says(scheme, tmp_path):
    folder, meant = write_pair(tmp_path, scheme)
    stored = inspect_model(folder).open_weights().stored
    assert stored.keys() == meant.keys()
    for name, values in meant.items():
        np.testing.assert_array_equal(stored[name].whole(), values, name)


@pytest.mark.parametrize(
    ("scheme", "tensor", "matmul"),
    [
        ("gptq-asymmetric-ordered", 1, "auto"),
        ("fp8-block", 4, "auto"),
        ("awq", 4, "xla"),
        ("nvfp4", 1, "xla"),
        ("gptq-8-channel", 2, "auto"),
    ],
)
@pytest.mark.exhaustive("awq*", "nvfp4*", "gptq-8*")
def test_they_stay_quantised_and_give_the_answers_of_their_weights(scheme, tensor, matmul, tmp_path):
    folder, meant = write_pair(tmp_path, scheme)
    model = load_model(folder, mesh=mesh_of(tensor), matmul=matmul)
    dense = load_model(write_model(tmp_path / "b", HYBRID, meant), matmul=matmul)
    experts = [each.decoder.blocks[0].mixers[1].up for each in (model, dense)]
    assert all(isinstance(product.method, quantized.QuantizedMethod) for product in experts[0].products)
    if matmul != "xla":  # whose tiles are larger than these matrices
        assert size_in_bytes(experts[0]) < (0.8 if "ordered" in scheme else 0.5) * size_in_bytes(experts[1])
    assert_same_answers(model, dense)


@pytest.mark.parametrize("scheme", ["fp8-block", "awq", "gptq-asymmetric-ordered", "compressed-8-plain"])
def test_the_config_alone_tells_the_shapes(scheme, tmp_path):
    model = load_model(write_pair(tmp_path, scheme)[0])
    planned = make_loader(parse(EngineConfig, {}), model.mesh, abstract=True).load(model.info, "auto")
    shapes = [[(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(each.decoder)] for each in (planned, model)]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("experts", [None, 2])
def test_a_matrix_is_packed_a_few_panels_at_a_time(backend, experts, monkeypatch):
    monkeypatch.setattr(quantized, "_WEIGHTS_AT_A_TIME", 1)
    format = TARGET_RECIPES["int4"].matrices
    tensors = {str(i): np.random.default_rng(i).standard_normal((rows, 64)) for i, rows in enumerate([150, 40] * 2)}
    parts = tuple(Part.whole(name, *tensor.shape) for name, tensor in tensors.items())
    matrix = WeightSpec(parts, ("whole",) * (3 if experts else 2), np.dtype("float32"), 1, experts)
    spec = quantized.QuantizedSpec(matrix, quantized.Quantization(format), backend)
    found = spec.assemble(lambda name, rows, columns: tensors[name][rows, columns], 0)
    whole = quantize(format, np.concatenate(list(tensors.values())))
    stack = jax.tree.map(lambda array: array.reshape(*matrix.shard_shape[:-1], -1), whole)
    np.testing.assert_equal(found, quantized._layout(backend).pack(format, stack))


def test_stacked_experts_in_fp8_and_mxfp4(tmp_path):
    random = np.random.default_rng(0)
    options, write = SCHEMES["fp8-block"]
    experts = [write(random, (24, 32)) for _ in range(3)]  # a block spans the two halves
    stacks = {f"x.experts.gate_up_proj{kind[6:]}": np.stack([e[0][kind] for e in experts]) for kind in experts[0][0]}
    write_model(tmp_path / "a", {}, stacks)
    found = list_tensors(tmp_path / "a", parse_schemes(options))
    np.testing.assert_array_equal(found["x.experts.2.up_proj.weight"].whole(), experts[2][1][12:])

    codes, exponents = random.integers(0, 16, (3, 6, 2, 32), np.uint8), random.integers(120, 130, (3, 6, 2), np.uint8)
    stacks = {"blocks": codes[..., 0::2] + 16 * codes[..., 1::2], "scales": exponents, "bias": random.random((3, 6))}
    write_model(tmp_path / "b", {}, {f"x.experts.gate_up_proj_{kind}": stack for kind, stack in stacks.items()})
    found = list_tensors(tmp_path / "b", parse_schemes({"quant_method": "mxfp4"}), interleaved_experts=True)
    meant = (FP4_VALUES[codes] * 2.0 ** (exponents[..., None] - 127.0)).reshape(3, 6, 64)
    np.testing.assert_array_equal(found["x.experts.1.up_proj.weight"].whole(), meant[1, 1::2])
    np.testing.assert_array_equal(found["x.experts.2.gate_proj.bias"].whole(np.float64), stacks["bias"][2, 0::2])


def test_rounding_is_at_least_as_close_as_the_plain_rule():
    weights = np.random.default_rng(0).standard_t(8, (300, 2048)).astype(ml_dtypes.bfloat16)
    weights[0] = 0
    groups = weights[1:].astype(np.float32).reshape(-1, 32)
    largest = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1)
    rows = weights[1:].astype(np.float32)
    by_row = np.abs(rows).max(1, keepdims=True) / 448
    plain = {  # int8's scale is kept in bfloat16, so its largest weight is not exact
        "int8": (np.rint(groups / largest * 127) * largest / 127, 1.4),
        "int4": (np.rint(groups / largest * -8).clip(-8, 7) * largest / -8, 0.9),
        "fp8": ((rows / by_row).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * by_row, 1.001),
    }
    for name, (rounded, ratio) in plain.items():
        format = TARGET_RECIPES[name].matrices
        found = dequantize(format, quantize(format, weights))
        assert not found[0].any()
        ours, theirs = (np.square(rows * (each.reshape(rows.shape) - rows)).mean() for each in (found[1:], rounded))
        assert ours < ratio * theirs, name


@pytest.mark.parametrize(("name", "tensor"), [("int4", 2), ("int8", 1), ("fp8", 1)])
@pytest.mark.exhaustive("int8*", "fp8*")
def test_a_target_is_rounded_as_it_loads_and_alike_on_any_mesh(name, tensor, tmp_path):
    tensors, recipe = random_tensors(CONFIGS["moe"]), TARGET_RECIPES[name]
    rounded = dict(tensors)
    for key, values in tensors.items():
        if values.ndim == 2 and ".gate.weight" not in key:
            format = recipe.matrices if "layers" in key and "v_proj" not in key else recipe.tables
            rounded[key] = dequantize(format, quantize(format, values))
    model = load_model(write_model(tmp_path / "a", CONFIGS["moe"], tensors), quantization=name, mesh=mesh_of(tensor))
    assert_same_answers(model, load_model(write_model(tmp_path / "b", CONFIGS["moe"], rounded)))


def test_trees_give_the_quantised_models_plain_tokens(tiny):
    target = {"model": tiny, "dtype": "bfloat16", "quantization": "int4"}
    config = SECTIONS | {"target": target, "forest": {"budget": 12}, "sampling": {"temperature": 0.8, "max_tokens": 16}}
    drafter = {"kind": "lm", "model": tiny, "dtype": "int4", "depth": 3, "width": 2}
    engines = [Engine.from_config(config | own) for own in ({}, {"drafter": drafter})]
    assert engines[0].report()["quantization"] == "int4"
    plain, trees = (engine.generate(PROMPTS) for engine in engines)
    assert token_ids(trees) == token_ids(plain)
    assert tokens_per_round(trees) > 2


def test_a_stored_format_of_8_bits_gives_way_to_the_one_asked_for(tmp_path):
    def elements(scheme, quantization):
        (tmp_path / scheme).mkdir()
        decoder = load_model(write_pair(tmp_path / scheme, scheme)[0], quantization=quantization).decoder
        linears = (decoder.blocks[1].mixers[0].output, decoder.output)
        return [linear.products[0].method.format.element for linear in linears]

    assert elements("fp8-block", "int4") == ["int4", "int8"]
    assert elements("fp8-tensor", "int8") == ["int8", "int8"]
    assert elements("awq", "fp8") == ["int4", "fp8"]


OUTPUT = "model.layers.1.self_attn.o_proj."


@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"bits": 3}, {}, "bits=3; supported: FP8"),
        ({"checkpoint_format": "marlin"}, {}, "checkpoint_format='marlin'"),
        ({"quant_method": "bitsandbytes"}, {}, "quant_method='bitsandbytes'; supported: FP8"),
        ({"quant_method": "awq", "version": "gemv"}, {}, "version='gemv'"),
        ({"dynamic": {"-:(": {}}}, {}, "bad pattern '('"),
        (SCHEMES["compressed"][0] | {"transform_config": {"config_groups": 1}}, {}, "transform_config="),
        ({"group_size": 16}, {}, "qzeros is I32(16, 4), but config.json implies I32(16, 2)"),
        ({"quant_method": "fp8"}, {}, "but config.json implies a F8_E4M3 matrix"),
        ({}, {f"{OUTPUT}scales": None}, f"it has no {OUTPUT}scales"),
        ({}, {f"{OUTPUT}g_idx": np.zeros(64, np.int32)}, "g_idx does not give the groups"),
        ({}, {f"{OUTPUT}qzeros": np.zeros((8, 4), np.int32)}, "config.json says that it is symmetric"),
        ({}, {f"{OUTPUT}bias": np.ones(32, np.float32)}, f"unknown tensor {OUTPUT}bias"),
    ],
)
def test_refusals(options, tensors, message, tmp_path):
    config, write = gptq()
    stored = quantise(random_tensors(HYBRID), write, is_quantised)[0] | tensors
    stored = {name: tensor for name, tensor in stored.items() if tensor is not None}
    with pytest.raises(InputError, match=re.escape(message)):
        load_model(write_model(tmp_path, HYBRID | {"quantization_config": config | options}, stored))


def test_a_mesh_refuses_activation_order_before_the_weights_are_needed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(HYBRID | {"quantization_config": gptq(shuffled=True)[0]}))
    with pytest.raises(InputError, match="activation order"):
        load_model(tmp_path, mesh=mesh_of(2))
