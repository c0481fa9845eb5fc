"""Structured output on llguidance: compiling grammars, following them, and shaping trees by them."""
