"""Tiny models with a template in each syntax of tool calls, and the habits of real templates."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import tokenizers
from support import TINY_CONFIG
from tokenizers import decoders, models, pre_tokenizers

from tare import _native

END = "<end>"


@dataclass(frozen=True)
class Family:
    template: str
    #: What the model writes for a list of names and arguments.
    write: Callable
    tokens: tuple = ()
    #: What it writes before and after its thoughts.
    thoughts: tuple = ()


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def objects(calls, key="arguments"):
    return [dumps({"name": name, key: arguments}) for name, arguments in calls]


def hermes(calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects(calls))


def array(before, after=""):
    return lambda calls: f"{before}[{', '.join(objects(calls))}]{after}"


def each(spell, separator="", before="", after=""):
    return lambda calls: before + separator.join(spell(*call) for call in calls) + after


def xml(name, arguments):
    parameters = "".join(
        f"<parameter={key}>\n{value if isinstance(value, str) else dumps(value)}\n</parameter>\n"
        for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def glm(space):
    def spell(name, arguments):
        parameters = "".join(
            f"<arg_key>{key}</arg_key>{space}"
            f"<arg_value>{value if isinstance(value, str) else dumps(value)}</arg_value>{space}"
            for key, value in arguments.items()
        )
        return f"<tool_call>{name}{space}{parameters}</tool_call>"

    return each(spell, space)


def keywords(name, arguments):
    return f"{name}({', '.join(f'{key}={dumps(value)}' for key, value in arguments.items())})"


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in sorted(value.items())) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def turns(body, before="", prompt="<turn>assistant\n"):
    return f"{before}{{% for m in messages %}}{body}{{% endfor %}}{prompt}"


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"


def for_calls(body):
    return f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{body}{{% endfor %}}"


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


TOOLS = "{% if tools %}<turn>tools\n{{ tools | tojson }}<end>{% endif %}"
TURN = "<turn>{{ m.role }}\n{{ m.content }}"
THINK = ("<think>\n", "\n</think>\n\n")
BEGIN_ALL, BEGIN, SEPARATOR, FINISH, FINISH_ALL = DEEPSEEK_TOKENS = tuple(
    deepseek(f"<|tool_{name}|>")
    for name in ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
)


def deepseek_template(call):
    """It never shows the tools, and keeps only the last system message."""
    calls = f"{{% if m.tool_calls %}}{BEGIN_ALL}{for_calls(call)}{FINISH_ALL}{{% endif %}}"
    return turns(
        "{% if m.role != 'system' %}<turn>{{ {'tool': 'result'}.get(m.role, m.role) }}"
        f"{{{{ m.content.split('</think>')[-1] }}}}{calls}<end>{{% endif %}}",
        before="{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}",
    )


def glm_family(space, thoughts):
    call = (
        f"<tool_call>{{{{ f.name }}}}{space}{{% for key, value in f.arguments.items() %}}"
        f"<arg_key>{{{{ key }}}}</arg_key>{space}<arg_value>{{{{ value }}}}</arg_value>{space}"
        "{% endfor %}</tool_call>"
    )
    names = ("tool_call", "arg_key", "arg_value", "think")
    tokens = tuple(f"<{slash}{name}>" for name in names for slash in ("", "/"))
    return Family(turns(TURN + for_calls(call) + END, before=TOOLS), glm(space), tokens, thoughts)


# One call a turn, with thoughts or text but not both. Those vanish once an answer follows, as does
# a late system message. A result needs a call, and a tool a description.
HARMONY = Family(
    turns(
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set n.name = f.name %}"
        + refuse("m.content and m.thinking")
        + "{% if (m.content or m.thinking) and not messages[loop.index:]"
        " | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
        "{% endif %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json"
        "<|message|>{{ f.arguments | tojson }}<|call|>{% elif m.role == 'tool' %}"
        + refuse("not n.name")
        + "<|start|>functions.{{ n.name }} to=assistant<|channel|>commentary<|message|>"
        "{{ m.content | tojson }}<|end|>{% elif m.role == 'assistant' %}{% set n.name = '' %}"
        "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
        "{% elif m.role == 'user' or loop.first %}"
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}",
        before="{% set n = namespace(name='') %}"
        "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|>"
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}",
        prompt="{{ '<|start|>assistant' if add_generation_prompt }}",
    ),
    each(
        lambda name, arguments: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
            + dumps(arguments)
        )
    ),
    (
        "<|start|>",
        "<|channel|>",
        "<|constrain|>",
        "<|message|>",
        "<|end|>",
        "<|call|>",
        "<|return|>",
    ),
)

FAMILIES = {
    "hermes": Family(
        turns(
            f"{TURN}{for_calls('<tool_call>{{ f | tojson }}</tool_call>')}<end>",
            before=TOOLS,
        ),
        hermes,
        ("<tool_call>", "</tool_call>", "<think>", "</think>"),
        THINK,
    ),
    # One call a turn, which hides the turn's text.
    "llama3_json": Family(
        turns(
            refuse("m.tool_calls | length > 1")
            + "<turn>{{ m.role }}\n{{ m.content if not m.tool_calls }}"
            + for_calls('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }} }')
            + END,
            before=TOOLS,
        ),
        lambda calls: "<|python_tag|>" + "; ".join(objects(calls, "parameters")),
        ("<|python_tag|>",),
    ),
    # Arguments must be an object, and a system message the first. It opens the thoughts.
    "qwen3_xml": Family(
        turns(
            refuse("m.role == 'developer' or m.role == 'system' and not loop.first")
            + TURN
            + for_calls(
                "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
                "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>"
            )
            + END,
            before=refuse("'user' not in messages | map(attribute='role')") + TOOLS,
            prompt="<turn>assistant\n<think>\n",
        ),
        each(xml, "\n"),
        ("<tool_call>", "</tool_call>", "<think>", "</think>"),
        ("", THINK[1]),
    ),
    # It shows tools, but not calls.
    "granite": Family(
        turns(TURN + END, before="{{ 'Call with <|tool_call|>.' if tools }}" + TOOLS),
        array("<|tool_call|>"),
        ("<|tool_call|>",),
    ),
    # Tools need a description, and arguments that are no object vanish.
    "gemma4": Family(
        turns(
            TURN
            + for_calls(
                "<|tool_call>call:{{ f.name }}{{ '{' }}{% if f.arguments is mapping %}"
                '{% for key, value in f.arguments | dictsort %}{{ key }}:<|"|>{{ value }}<|"|>,'
                "{% endfor %}{% endif %}}<tool_call|>"
            )
            + END,
            before="{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
            "{% endfor %}",
        ),
        each(lambda name, arguments: f"<|tool_call>call:{name}{gemma(arguments)}<tool_call|>"),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        ("<|channel>thought\n", "\n<channel|>"),
    ),
    # Ids have nine characters, turns alternate, and the system message needs a last user's.
    "mistral_array": Family(
        turns(
            "{% if m.tool_calls %}[TOOL_CALLS] ["
            + for_calls(refuse("c.id | length != 9") + "{{ dict(f, id=c.id) | tojson }}")
            + "]{% elif m.role == 'tool' %}"
            + refuse("m.tool_call_id | length != 9")
            + "{{ m.tool_call_id }}={{ m.content }}"
            + "{% elif m.role != 'system' or not loop.first %}"
            + refuse("m.role != ['user', 'assistant'][n.turns % 2]")
            + "{% set n.turns = n.turns + 1 %}{% if loop.last and messages[0].role == 'system' %}"
            + f"{{{{ messages[0].content }}}}{{% endif %}}{TURN}{{% endif %}}",
            before="{% set n = namespace(turns=0) %}" + TOOLS,
        ),
        array("[TOOL_CALLS] "),
        ("[TOOL_CALLS]",),
    ),
    "mistral": Family(
        turns(
            refuse("not m.content and not m.tool_calls")
            + TURN
            + for_calls(
                "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
            )
            + END,
            before=TOOLS,
        ),
        each(lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{dumps(arguments)}"),
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"),
        ("[THINK]", "[/THINK]"),
    ),
    # Tools are a string on the system message.
    "phi4_mini_json": Family(
        turns(TURN + "{% if m.role == 'system' %}{{ '' + m.get('tools', '') }}{% endif %}<end>"),
        array("<|tool_call|>", "<|/tool_call|>"),
        ("<|tool_call|>", "<|/tool_call|>"),
    ),
    "deepseek_v3": Family(
        deepseek_template(
            f"{BEGIN}function{SEPARATOR}{{{{ f.name + '\n```json\n' + f.arguments }}}}\n```{FINISH}"
        ),
        each(
            lambda name, arguments: (
                f"{BEGIN}function{SEPARATOR}{name}\n```json\n{dumps(arguments)}\n```{FINISH}"
            ),
            "\n",
            BEGIN_ALL,
            FINISH_ALL,
        ),
        DEEPSEEK_TOKENS,
        THINK,
    ),
    "deepseek_v31": Family(
        deepseek_template(f"{BEGIN}{{{{ f.name }}}}{SEPARATOR}{{{{ f.arguments }}}}{FINISH}"),
        each(
            lambda name, arguments: f"{BEGIN}{name}{SEPARATOR}{dumps(arguments)}{FINISH}",
            "",
            BEGIN_ALL,
            FINISH_ALL,
        ),
        DEEPSEEK_TOKENS,
        THINK,
    ),
    "glm45": glm_family("\n", ("\n<think>", "</think>\n")),
    "glm47": glm_family("", ("<think>", "</think>")),
    # A call's name is its message's metadata, and a result is an observation.
    "glm4": Family(
        turns(
            "{% if m.role == 'observation' %}<|observation|>{{ m.content }}"
            "{% elif m.role != 'tool' %}<|{{ m.role }}|>{{ m.metadata }}\n"
            "{{ m.content }}{% endif %}",
            before=TOOLS,
            prompt="<|assistant|>",
        ),
        each(lambda name, arguments: f"<|assistant|>{name}\n{dumps(arguments)}"),
        ("<|assistant|>", "<|observation|>"),
    ),
    "olmo3": Family(
        turns(
            TURN
            + for_calls(
                "<function_calls>{{ f.name }}({% for key, value in f.arguments.items() %}"
                "{{ key }}={{ value | tojson }}{% endfor %})</function_calls>"
            )
            + END,
            before=TOOLS,
        ),
        each(keywords, "\n", "<function_calls>", "</function_calls>"),
        ("<function_calls>", "</function_calls>"),
    ),
    # It knows of neither tools nor system messages, whatever its comment says.
    "plain": Family(
        turns(
            refuse("m.role != ['user', 'assistant'][loop.index0 % 2]") + TURN + END,
            before="{# tools ipython [TOOL_CALLS] <think> developer #}",
        ),
        hermes,
    ),
}


def write_tokenizer(folder, template, special=(), added=(), **config):
    """A token for each byte, and for each of the markers."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({each: at for at, each in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, "<turn>", *special])
    backend.add_tokens(list(added))
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config |= {"eos_token": END, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_model(folder, family):
    sizes = {"hidden_size": 64, "head_dim": 32, "num_hidden_layers": 1}
    config = TINY_CONFIG | sizes | {"max_position_embeddings": 8192, "eos_token_id": 256}
    _native.write_random_model(json.dumps(config), folder)
    return write_tokenizer(folder, family.template, family.tokens)
