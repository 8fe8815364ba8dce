"""An agent that searches some notes before it answers. One server does all of the work:

    tare serve ibm-granite/granite-3.1-1b-a400m-instruct \\
        sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
    python examples/retrieval_agent.py "When does the ferry leave on Sundays?"
"""

import json
import sys

import numpy as np
import openai

NOTES = [
    "The ferry leaves at 7:40 on weekdays.",
    "On Sundays the only ferry leaves at 11:15.",
    "The lighthouse is open to visitors from May to September.",
    "Bicycles cost 4 euros to take aboard.",
    "The bakery by the harbour closes at noon.",
]
SEARCH = {
    "type": "function",
    "name": "search_notes",
    "description": "Search the user's notes.",
    "parameters": {
        "type": "object",
        "properties": {"query": {"type": "string", "maxLength": 100}},
        "required": ["query"],
        "additionalProperties": False,
    },
}


def main(question: str, url: str = "http://127.0.0.1:8000/v1") -> None:
    client = openai.OpenAI(base_url=url, api_key="none")
    models = {card.task: card.id for card in client.models.list()}

    def embed(texts: list[str]) -> np.ndarray:
        reply = client.embeddings.create(model=models["embed"], input=texts)
        return np.array([each.embedding for each in reply.data])

    def search(query: str) -> str:
        near = [NOTES[i] for i in np.argsort(-index @ embed([query])[0])[:3]]
        ranked = client.post("/rerank", body={"query": query, "documents": near}, cast_to=object)
        return near[ranked["results"][0]["index"]]

    index = embed(NOTES)
    options = {
        "model": models["generate"],
        "tools": [SEARCH],
        "temperature": 0,
        "max_output_tokens": 100,
    }
    reply = client.responses.create(
        input=question, tool_choice={"type": "function", "name": SEARCH["name"]}, **options
    )
    while calls := [item for item in reply.output if item.type == "function_call"]:
        results = []
        for call in calls:
            found = search(**json.loads(call.arguments))
            print(f"[{call.arguments} found: {found}]")
            results.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": found}
            )
        reply = client.responses.create(input=results, previous_response_id=reply.id, **options)
    print(reply.output_text)


if __name__ == "__main__":
    main(*sys.argv[1:])
