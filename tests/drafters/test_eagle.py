"""EAGLE-3 and MTP against the layers of the speculators package, round after round."""

import functools
import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy import special

from forest_jax import Engine, InputError, SamplingParams, load_model
from tests.drafters.eagle_models import LAYOUTS, write_eagle
from tests.drafters.test_block import ENGINE, PROMPTS, TOKENS, by_levels
from tests.models import oracle
from tests.random_models import CONFIGS

torch, transformers = oracle.torch, oracle.transformers
# So many children that each round accepts some and rejects most.
SEARCH = {"depth": 3, "width": 2, "children": 50}


def check_rounds(pools_of, model, drafter, step, first_features, tokens):
    """`step` runs a whole sequence of features and tokens, and gives the last row's feature and logits."""
    engine = Engine(
        model, {"drafter": drafter | SEARCH, "forest": {"budget": 400}, "engine": ENGINE | {"max_concurrency": 2}}
    )
    pools = pools_of(engine, PROMPTS, SamplingParams(max_tokens=TOKENS))
    for text, pool in pools:

        def expand(path, text=text):
            features = first_features(text[:-1])
            for depth in range(len(path) + 1):
                inherited, logits = step(features[None], torch.tensor([[*text[1:], *path[:depth]]]))
                features = torch.cat([features, inherited[None]])
            return sorted(zip(special.log_softmax(logits.numpy()), tokens.tolist(), strict=True), reverse=True)[:50]

        room = min(len(PROMPTS[text[0]]) + TOKENS - len(text) - 1, 3)
        assert pool == pytest.approx(by_levels(room, 2, expand), abs=2e-3)
    assert 8 < len(pools) < 3 * (TOKENS - 1)  # as many as if nothing were accepted


def attention_inputs(rotary, x, window=None):
    hidden = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf)
    mask = hidden.triu(1) + hidden.tril(-(window or x.shape[1]))
    return {"attention_mask": mask, "position_embeddings": rotary(x, torch.arange(x.shape[1])[None])}


@pytest.mark.parametrize(
    ("layout", "on"), [("official", "hybrid"), ("authors", "deep"), ("deepspec", "dense"), ("speculators", "dense")]
)
@pytest.mark.exhaustive("official*", "authors*", "deepspec*")
def test_eagle3(reference, target, pools_of, tmp_path, layout, on):
    (config, taps), folder = LAYOUTS[layout], write_eagle(tmp_path, layout)
    weights = {name: torch.tensor(tensor) for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    body = config.get("transformer_layer_config", config)
    windows = [body["sliding_window"], None] if layout == "speculators" else [None]
    if layout == "authors":
        torch.save(weights, tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    parts = reference("speculators.models.eagle3.model_definitions").model_classes[body["model_type"]]
    body = transformers.AutoConfig.for_model(**body, attn_implementation="eager")
    layers = [parts.first_layer_class(body, 0, config.get("norm_before_residual", False))]
    layers += [parts.decoder_layer_class(body, index) for index in range(1, len(windows))]
    for index, layer in enumerate(layers):
        prefix = "midlayer" if layout in ("official", "authors") else f"layers.{index}"
        layer.load_state_dict({name: weights[f"{prefix}.{name}"] for name in layer.state_dict()})

    def norm(name, x):
        weight = weights.get(f"{name}.weight")
        return x if weight is None else torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-3)

    def first_features(text):
        streams = target(on).streams(text)
        each = norm("input_norm", torch.tensor(np.hstack([streams[tap] for tap in taps]))).chunk(len(taps), 1)
        return torch.hstack([norm(f"fc_norm.{index}", x) for index, x in enumerate(each)]) @ weights["fc.weight"].T

    def step(features, tokens):
        x = torch.cat([weights.get("embed_tokens.weight", torch.tensor(target(on).tables[0]))[tokens], features], 2)
        for layer, window in zip(layers, windows, strict=True):
            x = layer(x, **attention_inputs(parts.rotary_emb_class(body), x, window))
        normed = norm("norm", x[0, -1])
        return normed if config.get("norm_output") else x[0, -1], normed @ weights["lm_head.weight"].T

    tokens = weights["t2d"].nonzero()[:, 0] if "t2d" in weights else np.arange(99)
    check_rounds(pools_of, target(on).model, {"kind": "eagle3", "model": folder}, step, first_features, tokens)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next"])
@pytest.mark.exhaustive("qwen3-next")
def test_mtp(reference, pools_of, tmp_path, family):
    whole = oracle.save(family, tmp_path, max_shard_size="100KB")
    config, body = whole.config.get_text_config(), getattr(whole.model, "language_model", whole.model)
    head = reference("speculators.models.mtp.model_definitions").mtp_model_classes[config.model_type]
    head, generator = head.first_layer_class(config), torch.Generator().manual_seed(2)
    published = {"hidden_layernorm": "pre_fc_norm_hidden", "token_layernorm": "pre_fc_norm_embedding"}
    published |= {"input_proj": "fc", "final_layernorm": "norm"}
    tensors = {}
    for name, tensor in head.state_dict().items():
        module, _, rest = name.partition(".")
        tensor.copy_(0.2 * torch.randn(tensor.shape, generator=generator))
        tensors[f"mtp.{published.get(module, f'layers.0.{module}')}.{rest}"] = tensor.numpy()
    save_file(tensors, tmp_path / "head.safetensors")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(tensors, "head.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    def rotary(x, positions):
        return body.rotary_emb(x, positions if family == "qwen3-next" else positions.expand(3, 1, -1))

    def step(features, tokens):
        normed = head(features, body.embed_tokens(tokens), **attention_inputs(rotary, features))[0, -1]
        return normed, whole.lm_head(normed)

    def first_features(text, known={}):  # noqa: B006
        if text not in known:
            known[text] = body(torch.tensor([text]), use_cache=False).last_hidden_state[0]
        return known[text]

    check_rounds(pools_of, load_model(tmp_path), {"kind": "mtp"}, step, first_features, np.arange(99))


@pytest.mark.exhaustive
def test_the_mtp_head_of_glm(pools_of, tmp_path):
    """It is stored as one more layer, whose number transformers must be told."""
    whole = oracle.save("glm4-moe", tmp_path)
    whole._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\."]
    tensors, random = load_file(tmp_path / "model.safetensors"), np.random.default_rng(2)
    shapes = {name.partition(".2.")[2]: value.shape for name, value in tensors.items() if "layers.2." in name}
    shapes |= dict.fromkeys(["enorm.weight", "hnorm.weight", "shared_head.norm.weight"], (48,))
    shapes |= {"eh_proj.weight": (48, 96), "embed_tokens.weight": (99, 48), "shared_head.head.weight": (99, 48)}
    for name, shape in shapes.items():
        tensors[f"model.layers.3.{name}"] = np.float32(0.2 * random.standard_normal(shape) + ("norm" in name))
    save_file(tensors, tmp_path / "model.safetensors")
    head = transformers.modeling_layers.MtpModel.from_pretrained(whole).requires_grad_(False)
    whole.requires_grad_(False)

    def step(features, tokens):
        normed = head.forward_layer(0, features, torch.arange(tokens.shape[1])[None], None, input_ids=tokens)[0, -1]
        return normed, whole.lm_head(normed)

    first_features = functools.cache(lambda text: whole.model(torch.tensor([text])).last_hidden_state[0])
    check_rounds(pools_of, load_model(tmp_path), {"kind": "mtp"}, step, first_features, np.arange(99))


def tokens_as_offsets(tensors):
    tensors["d2t"] += np.arange(len(tensors["d2t"]))


@pytest.mark.parametrize(
    ("layout", "options", "edit", "settings", "message"),
    [
        ("official", {"hidden_size": 64}, None, {}, "for another target: its hidden_size is 64"),
        ("official", {"target_hidden_size": 64}, None, {}, "its target_hidden_size is 64"),
        ("official", {"eagle_config": None}, None, {}, "it taps layers that"),
        ("official", {"parallel_drafting": True}, None, {}, "unknown option parallel_drafting"),
        ("official", {"fc_norm": "yes"}, None, {}, "fc_norm must be true or false"),
        ("specblock", {}, None, {}, "is not for drafter.kind=eagle3"),
        ("authors", {}, None, {"kind": "specblock"}, "is not for drafter.kind=specblock"),
        ("authors", {"draft_vocab_size": None}, None, {}, "use drafter.kind=lm. EAGLE-1 and EAGLE-2 are not supported"),
        ("official", {}, tokens_as_offsets, {}, "must hold offsets"),
        ("speculators", {"fc_norm": False}, None, {}, "has the unknown tensor fc_norm.0.weight"),
        ("specblock", {"rank_classes": 5}, None, {"kind": "specblock"}, "unsupported option rank_classes=5"),
        ("specblock", {}, None, {"kind": "specblock", "adapt_rate": 0.1}, "needs drafter.adapt=true"),
        (
            "official",
            {},
            None,
            {"kind": "mtp", "model": None},
            "needs a Qwen3.5-family or Qwen3-Next or GLM-4 MoE target",
        ),
    ],
)
def test_refusals_come_before_the_target_is_read(tmp_path, layout, options, edit, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["dense"]))
    drafter = {"kind": "eagle3", "model": write_eagle(tmp_path / "drafter", layout, options, edit)} | settings
    with pytest.raises(InputError, match=re.escape(message)):
        Engine.from_config({"target": {"model": str(tmp_path)}, "drafter": drafter})


def test_a_target_without_an_mtp_head(target):
    with pytest.raises(InputError, match="has no MTP head"):
        Engine(target("hybrid").model, {"drafter": {"kind": "mtp"}})
