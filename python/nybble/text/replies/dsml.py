"""The calls of DeepSeek-V4. They are MiniMax's with other tags, and each value says whether it is a string or JSON::

<｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>
"""  # noqa: RUF002

from nybble.text.grammar import Rules, any_of, literal
from nybble.text.replies.minimax import MiniMax
from nybble.text.replies.parameters import KEY, Parameter, listed_keys
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.tools import Tool

MARKER = "\uff5cDSML\uff5c"
_STRING, _JSON = '" string="true"', '" string="false"'


class Dsml(MiniMax):
    block, invoke, parameter = (MARKER + name for name in ("tool_calls", "invoke", "parameter"))

    def _key(self, scanner: Scanner, tool: Tool) -> Steps[Parameter | None]:
        text = yield from scanner.whole_run(KEY)
        key = text.removesuffix(_STRING if text.endswith(_STRING) else _JSON)
        if key in (text, "") or not (yield from scanner.take(">")):
            return None
        schema = {"type": "string" if text.endswith(_STRING) else "object"}  # the second stands for any JSON
        return Parameter(Tool(tool.name, {"properties": {key: schema}}, strict=False), key)

    def _values_rule(self, rules: Rules, tool: Tool) -> str:
        start, end = self._parameter, self._end_parameter
        text = rules.terminal(f"{rules.text_without(end)} {literal(end)}")
        if (keys := listed_keys(tool, KEY)) is None:
            return rf'({literal(start)} /[^<>"\n]+/ {any_of([_STRING + ">", _JSON + ">"])} {text} "\n")* "\n"?'

        def value(parameter: Parameter) -> str:
            words = [word for word in parameter.choices if word != "null" or parameter.is_string]
            string = rules.terminal(f"({any_of(words)} {literal(end)}) & {text}") if words else text
            forms = [] if parameter.is_json else [f"{literal(_STRING + '>')} {string}"]
            if not parameter.is_string:
                forms.append(f"{literal(_JSON + '>')} {rules.json(parameter.schema())} {literal(end)}")
            return " | ".join(forms)

        entries = (
            rf'({literal(start + key)} ({value(Parameter(tool, key))}) "\n"){"" if required else "?"}'
            for key, required in keys.items()
        )
        return " ".join([*entries, r'"\n"?'])  # a call without arguments has an empty line
