"""An OpenAI-compatible server: an asyncio loop beside the engine's thread, and worker processes.

The loop only moves bytes. A request passes `guard`, and `respond` hands its body to one of the
`workers`. There, in `host`, `body` reads it as one of the `requests`, and the responder of one of
the `endpoints` turns the engine's outputs into JSON. The request's `feed` carries submissions and
outputs between that worker and the engine. `responses` and `messages` translate to a `chat`.
"""
