"""The formats of tool calls. Each reads calls from a stream, and writes the rules that force them."""
