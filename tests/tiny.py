"""Tiny Llama checkpoints, and the same model in NumPy with no cache, no batch and no tree."""

import json
from pathlib import Path

import jax
import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file
from scipy import special

from forest_jax.engine.budget.fixed import Choice
from forest_jax.engine.planner import ScheduledRound
from forest_jax.forest.batch import Batch, Sampling

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{% if add_generation_prompt %}>{% endif %}"


def byte_tokenizer(*, reverse=False):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def write_checkpoint(folder, *, vocab=256, head_dim=16, noise=0.0, gain=3.0, tokenizer=True, edit=None, **options):
    hidden, mlp, heads, kv_heads, layers = 32, 48, 4, 2, 2
    shapes = {"model.norm": (hidden,)}
    for layer in range(layers):
        parts = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (heads * head_dim, hidden),
            "self_attn.k_proj": (kv_heads * head_dim, hidden),
            "self_attn.v_proj": (kv_heads * head_dim, hidden),
            "self_attn.o_proj": (hidden, heads * head_dim),
            "mlp.gate_proj": (mlp, hidden),
            "mlp.up_proj": (mlp, hidden),
            "mlp.down_proj": (hidden, mlp),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    shapes |= {"model.embed_tokens": (vocab, hidden), "lm_head": (vocab, hidden)}
    tensors = {}
    for index, (name, shape) in enumerate(shapes.items()):
        values = np.random.default_rng([index, 0]).standard_normal(shape)
        values += noise * np.random.default_rng([index, 1]).standard_normal(shape)
        scale = {"model.embed_tokens": 1, "lm_head": gain / hidden**0.5}.get(name, shape[-1] ** -0.5)
        tensors[f"{name}.weight"] = (values * scale + (len(shape) == 1)).astype(np.float32)
    if edit:
        edit(tensors)

    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": vocab, "hidden_size": hidden, "intermediate_size": mlp}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    config |= {"num_hidden_layers": layers, "max_position_embeddings": 96}
    (folder / "config.json").write_text(json.dumps(config | options))
    if tokenizer:
        byte_tokenizer().save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return str(folder)


class NaiveModel:
    def __init__(self, folder):
        stored = load_file(Path(folder) / "model.safetensors")
        self.weights = {name.removesuffix(".weight"): tensor.astype(np.float64) for name, tensor in stored.items()}
        self.config = json.loads((Path(folder) / "config.json").read_text())

    def logits(self, tokens):
        """For the token after these."""
        weights, size, count = self.weights, self.config["head_dim"], len(tokens)
        turn = np.exp(1j * np.arange(count)[:, None, None] * 1e4 ** -(np.arange(0, size, 2) / size))

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[name]

        def rotate(x):
            turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn
            return np.concatenate([turned.real, turned.imag], -1)

        x = weights["model.embed_tokens"][list(tokens)]
        for layer in (f"model.layers.{i}" for i in range(self.config["num_hidden_layers"])):
            normed = norm(x, f"{layer}.input_layernorm")
            q, k, v = ((normed @ weights[f"{layer}.self_attn.{n}_proj"].T).reshape(count, -1, size) for n in "qkv")
            q, k, v = (heads.swapaxes(0, 1) for heads in (rotate(q), rotate(k).repeat(2, 1), v.repeat(2, 1)))
            attention = np.tril(np.exp(q @ k.swapaxes(1, 2) / size**0.5))
            mixed = (attention / attention.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(count, -1)
            x = x + mixed @ weights[f"{layer}.self_attn.o_proj"].T
            normed = norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (normed @ weights[f"{layer}.mlp.{n}_proj"].T for n in ("gate", "up"))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj"].T
        return norm(x[-1], "model.norm") @ weights["lm_head"].T

    def greedy(self, prompt, count, *, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0):
        output = []
        for _ in range(count):
            logits = self.logits([*prompt, *output])
            for token in {*prompt, *output}:
                logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
                logits[token] -= presence_penalty * (token in output) + frequency_penalty * output.count(token)
            output.append(int(logits.argmax()))
        return output


def naive_beam(model, text, beam, room):
    pool, frontier = {}, {(): 0.0}
    for _ in range(min(beam.depth, room)):
        level = {}
        for path, priority in frontier.items():
            edges = special.log_softmax(beam.sharpness * model.logits([*text, *path]))
            level |= {(*path, int(token)): priority + edges[token] for token in np.argsort(-edges)[: beam.children]}
        pool |= level
        frontier = {path: level[path] for path in sorted(level, key=level.get, reverse=True)[: beam.width]}
        if np.exp(list(frontier.values())).sum() < beam.stop_below:
            break
    return pool


def random_prompts(count, seed=0, longest=30, vocab=256):
    random = np.random.default_rng(seed)
    return [random.integers(0, vocab, random.integers(1, longest)).tolist() for _ in range(count)]


def token_ids(results):
    return [result.token_ids for result in results]


def tokens_per_round(results):
    return sum(len(result.token_ids) for result in results) / sum(result.rounds for result in results)


def run_round(core, requests, bucket):
    """One round of a test's own choice, on a core that does not run ahead."""
    depth = core.budget.max_depth if bucket.budget else 0
    scheduled = ScheduledRound(requests, Choice(bucket, depth), None)
    launched = core.execute(scheduled)
    scheduled = core.advance(scheduled)
    for request in core.update(scheduled, core.executor.fetch(launched, requests)):
        request.publish()


def batch_of(params, text=(0,), prompt_length=1, seeds=None, context=16, stop_ids=()):
    """Requests with one text and these settings."""
    count = len(params)
    seeds = seeds or [(seed, 7) for seed in range(count)]
    sampling = jax.tree.map(lambda *values: np.stack(values), *map(Sampling.of, params, seeds, [stop_ids] * count))
    texts, zeros = np.zeros((count, context), np.int32), np.zeros(count, np.int32)
    texts[:, : len(text)] = text
    return jax.device_put(Batch(zeros, texts, zeros + len(text), zeros + prompt_length, *[zeros] * 4, sampling))
