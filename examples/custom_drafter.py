"""A drafter of your own: it learns which token the target puts after each, and drafts a chain of those."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from forest_jax import Accepted, Batch, Capacity, Drafter, Engine, Forest, Pool, Verified, load_model


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bigrams(Drafter):
    vocab_size: int = field(metadata={"static": True})

    @property
    def max_depth(self) -> int:
        return 4

    def init_state(self, capacity: Capacity) -> jax.Array:
        return jnp.zeros(self.vocab_size, jnp.int32)

    def draft(self, table: jax.Array, batch: Batch) -> tuple[Pool, jax.Array]:
        chain = [table[batch.anchor_token]]
        while len(chain) < self.max_depth:
            chain.append(table[chain[-1]])
        token = jnp.stack(chain, axis=1)
        place = jnp.broadcast_to(jnp.arange(self.max_depth), token.shape)
        # A priority is the log chance that the whole path is accepted. Here each step halves it.
        return Pool(token, parent=place - 1, priority=(place + 1) * jnp.log(0.5), max_depth=self.max_depth), table

    def observe(
        self, table: jax.Array, batch: Batch, forest: Forest, verified: Verified, accepted: Accepted
    ) -> jax.Array:
        rows = forest.scored_rows
        token = jnp.where((rows >= 0) & forest.is_live[rows], forest.token[rows], self.vocab_size)
        return table.at[token].set(verified.logits.argmax(1).astype(jnp.int32), mode="drop")


if __name__ == "__main__":
    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    engine = Engine(model, {"forest": {"budget": 4}}, drafter=Bigrams(vocab_size=49152))
    (result,) = engine.generate("Write the three times table, as in 3 x 1 = 3.")
    print(f"{result.text}\n{len(result.token_ids)} tokens in {result.rounds} rounds")
