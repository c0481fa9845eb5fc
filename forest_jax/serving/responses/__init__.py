"""OpenAI's Responses API, without stored state: a body becomes a chat, and its answer a list of items."""
