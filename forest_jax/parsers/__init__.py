"""How models write their reasoning and their tool calls: parsers that take an output apart, and grammars for it."""

from forest_jax.parsers.formats import OutputFormat, output_format
from forest_jax.parsers.parser import OutputParser
from forest_jax.parsers.parts import CallDelta, Delta, ToolCall
from forest_jax.parsers.tools import ToolUse, read_tools

__all__ = ["CallDelta", "Delta", "OutputFormat", "OutputParser", "ToolCall", "ToolUse", "output_format", "read_tools"]
