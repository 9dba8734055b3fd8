import json

from openai import OpenAI
from preamble import FUNCTION, KEY, MODEL, QUESTION, REPORT, URL, Weather, get_weather


def stream(**request):
    with OpenAI(base_url=f"{URL}/v1", api_key=KEY).chat.completions.stream(model=MODEL, **request) as events:
        assert sum(event.type in ("content.delta", "tool_calls.function.arguments.delta") for event in events) > 2
        return events.get_final_completion().choices[0].message


closed = FUNCTION["parameters"] | {"additionalProperties": False}
tools = [{"type": "function", "function": FUNCTION | {"parameters": closed, "strict": True}}]
messages = [{"role": "user", "content": QUESTION}]
reply = stream(messages=messages, tools=tools)
[call] = reply.tool_calls
result = get_weather(**json.loads(call.function.arguments))
messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
print(stream(messages=messages, tools=tools).content)
print(repr(stream(messages=[{"role": "user", "content": REPORT}], response_format=Weather).parsed))
