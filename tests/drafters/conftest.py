import pytest

from forest_jax.round import draft


@pytest.fixture
def pools_of(monkeypatch):
    """Runs an engine, and returns each (known text, {path: priority}) that its drafter was asked for and offered."""

    def run(engine, prompts, params=None):
        seen, runner = [], engine._loop.runner

        def spy(shape, name, stage, *arguments, **options):
            result = stage(*arguments, **options)
            if stage is draft:
                batch, pool = arguments[2], result[0]
                for lane, length in enumerate(batch.length.tolist()):
                    tokens, parents, priorities = (a[lane].tolist() for a in (pool.token, pool.parent, pool.priority))
                    paths = []
                    for token, parent in zip(tokens, parents, strict=True):
                        paths.append((*paths[parent], token) if parent >= 0 else (token,))
                    offered = [(path, p) for path, p in zip(paths, priorities, strict=True) if p > float("-inf")]
                    assert len(dict(offered)) == len(offered), "equal siblings"
                    if length:
                        seen.append((tuple(batch.text[lane].tolist()[:length]), dict(offered)))
            return result

        with monkeypatch.context() as patch:
            patch.setattr(runner, "_call", spy)
            engine.generate(prompts, params)
        return seen

    return run
