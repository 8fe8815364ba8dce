"""A chat's `tools` and `tool_choice`."""

import json
from dataclasses import dataclass
from typing import Any

from tare.serve.fields import Fields
from tare.serve.settings import MAX_TOOLS
from tare.serve.tool_calls import HERMES, LLAMA, XML, Style, ToolCallParser
from tare.serve.xml_calls import FUNCTION, PARAMETER, XmlCallParser, spell_call

_STYLES = {"hermes": HERMES, "llama3_json": LLAMA, "qwen3_coder": XML, "qwen3_xml": XML}
# Templates with these teach the model a syntax that is none of ours, unless it is Qwen's XML.
_FOREIGN_MARKS = ("[TOOL_CALLS]", "<function=", "<arg_key>", "tool▁call")
_XML_MARKS = (XML.opening, FUNCTION, PARAMETER)
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tools:
    declared: list[dict[str, Any]]
    #: The schema of the arguments of each function that may be called. Empty if none may be.
    schemas: dict[str, dict[str, Any]]
    style: Style
    required: bool
    strict: bool
    parallel: bool

    def parser(self) -> ToolCallParser | XmlCallParser:
        if self.style != XML:
            return ToolCallParser(self.style, self.schemas)
        functions = [tool["function"] for tool in self.declared]
        return XmlCallParser({each["name"]: each.get("parameters") or {} for each in functions})


def read_tools(fields: Fields, template: str, parser: str) -> Tools | None:
    declared = fields.take("tools", list, [])
    choice: Any = fields.take("tool_choice", object, "auto")
    parallel = fields.take("parallel_tool_calls", bool, True)
    if len(declared) > MAX_TOOLS:
        fields.refuse("tools", f"may have at most {MAX_TOOLS} entries")
    schemas, strict = {}, set()
    for index, tool in enumerate(declared):
        function = _function(Fields(tool, f"tools[{index}]"))
        name = function.need("name", str)
        if not name or not name.isprintable() or {*name} & {*'"\\'} or name in schemas:
            function.refuse("name", "must be unique, and have no quotes or control characters")
        schemas[name] = {"type": "object", **function.take("parameters", dict, _NO_ARGUMENTS)}
        if function.take("strict", bool):
            strict.add(name)

    names, mode = _read_choice(choice, list(schemas), fields)
    if not declared:
        return None
    if parser == "auto" and all(mark in template for mark in _XML_MARKS):
        parser = "qwen3_xml"
    if mode == "auto" and parser == "auto" and any(mark in template for mark in _FOREIGN_MARKS):
        fields.refuse("tools", "are not supported: the model has another syntax for calls")
    if mode == "auto":  # Only what asks to be strict is held to its schema.
        schemas = {name: schemas[name] if name in strict else {"type": "object"} for name in names}
    is_llama = "ipython" in template and HERMES.opening not in template
    return Tools(
        declared,
        {name: schemas[name] for name in names},
        style=_STYLES.get(parser, LLAMA if is_llama else HERMES),
        required=mode in ("required", "named"),
        strict=bool(strict & {*names}),
        parallel=parallel and mode != "named",
    )


def explain_tools(messages: list[dict[str, Any]], tools: Tools) -> list[dict[str, Any]]:
    """The conversation for a template that knows nothing of tools, and would leave them out."""
    style = tools.style

    def spell(name: str, arguments: Any) -> str:
        if style == XML:
            return spell_call(name, arguments)
        call = json.dumps({"name": name, style.key: arguments}, ensure_ascii=False)
        return f"{style.opening}\n{call}\n{style.closing}" if style.opening else call

    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools.declared)
    example = spell("NAME", {"PARAMETER": "VALUE"})
    lesson = f"You can call these functions:\n{listed}\n\nTo call one, reply with:\n{example}"
    explained = []
    for message in messages:
        calls = [spell(**call["function"]) for call in message.get("tool_calls", [])]
        content = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool":
            explained.append({"role": "user", "content": f"The function returned:\n{content}"})
        else:
            explained.append({"role": message["role"], "content": content})
    if explained[0]["role"] == "system":
        lesson = f"{explained.pop(0)['content']}\n\n{lesson}"
    return [{"role": "system", "content": lesson}, *explained]


def _read_choice(choice: Any, names: list[str], fields: Fields) -> tuple[list[str], str]:
    """The functions that may be called, and the mode."""
    chosen, mode = names, choice
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = Fields(choice, "tool_choice").part("allowed_tools")
        mode, listed = allowed.take("mode", str, "auto"), allowed.need("tools", list)
        chosen = [_function(Fields(tool, "tool_choice")).need("name", str) for tool in listed]
    if isinstance(mode, dict):
        mode, chosen = "named", [_function(Fields(choice, "tool_choice")).need("name", str)]
    elif mode not in ("none", "auto", "required"):
        fields.refuse("tool_choice", 'must be "none", "auto", "required" or an object')
    if {*chosen} - {*names} or (mode == "required" and not chosen):
        fields.refuse("tool_choice", "asks for a function that is not among the tools")
    return [] if mode == "none" else chosen, mode


def _function(tool: Fields) -> Fields:
    if tool.take("type", str, "function") != "function":
        tool.refuse("type", 'must be "function"')
    return tool.part("function")
