"""Servers behind an OpenAI-compatible API.

`wire` writes requests and reads replies, a `visit` sends them, and the `caller` adds prompts and
the `rescoring` by an original, whose `noise` is the yardstick. The properties are in `prompts`,
`replies`, `routes` and `numbers`, and `causes` and `explain` find the words.
"""
