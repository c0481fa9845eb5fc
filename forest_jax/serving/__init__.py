"""An OpenAI-compatible HTTP server. It needs the extra `serve`."""
