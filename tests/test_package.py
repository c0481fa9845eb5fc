import ast
import re
import subprocess
import sys
from pathlib import Path

from forest_jax.config import Config
from forest_jax.config_file import load_config
from forest_jax.drafters.kinds import KINDS

ROOT = Path(__file__).parents[1]
LAYERS = [
    "cli",
    "serving",
    "benchmark",
    "training",
    "engine",
    "config_file",
    "config",
    "round",
    "drafters",
    "models",
    "forest",
]


def test_importing_touches_no_device_and_changes_no_setting():
    program = """
import jax
before = dict(jax.config.values)
import forest_jax, forest_jax.cli.main, pallas_kernels.tree_attention
assert not jax._src.xla_bridge.backends_are_initialized()
assert before.items() <= jax.config.values.items()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_imports_point_one_way():
    def imports(path):
        return [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]

    for place, layer in enumerate(LAYERS):
        above = {f"forest_jax.{name}" for name in LAYERS[:place]}
        for path in [*ROOT.glob(f"forest_jax/{layer}/**/*.py"), *ROOT.glob(f"forest_jax/{layer}.py")]:
            assert not above & {".".join(module.split(".")[:2]) for module in imports(path)}, path
    assert not [path for path in ROOT.glob("pallas_kernels/**/*.py") if "forest_jax" in " ".join(imports(path))]


def test_the_manual_names_every_config_key():
    named = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/configuration.md").read_text()))
    keys = {key for section in Config.model_fields.values() for key in getattr(section.annotation, "model_fields", ())}
    assert keys | {key for kind in KINDS.values() for key in kind.model_fields} <= {
        name.split(".")[-1] for name in named
    }


def test_every_preset_is_valid_and_has_a_name_of_its_own():
    for path in ROOT.glob("configs/**/*.yaml"):
        assert load_config(path.stem) == load_config(path)
