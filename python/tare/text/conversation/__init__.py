"""Conversations in OpenAI's form to a model's prompt, and its reply back to that form.

`format.ChatFormat` is the way in. Nothing here knows the engine or HTTP.

    messages, tools     check what the caller sent, as constraint does
    dialect             what a template's rendered probes tell about it
    fit                 rewrites a conversation until the template shows all of it
    syntax              the table of ways in which models write calls and thoughts
    reply               takes a reply apart as it arrives, with calls, arguments and cursor
    channels            does that for Harmony, whose replies are several messages
    grammar             holds a reply to a constraint or to calls, with value_rules and schemas
"""
