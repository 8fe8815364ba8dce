"""Text to token ids and back. Nothing here knows the engine.

`Tokenizer` and `Chat` may be shared between threads; a `TextStream` belongs to one answer.
"""
