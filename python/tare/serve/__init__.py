"""An OpenAI-compatible server: one asyncio loop beside the engine's thread.

A request passes `guard`, is read by `fields` into a `task` (of `completions` or `chat`), and its
choices follow the engine through a `feed` until `respond` has sent them.
"""
