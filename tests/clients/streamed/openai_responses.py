import json

from openai import OpenAI
from preamble import FUNCTION, KEY, MODEL, QUESTION, REPORT, URL, Weather, get_weather


def stream(**request):
    with OpenAI(base_url=f"{URL}/v1", api_key=KEY).responses.stream(model=MODEL, **request) as events:
        assert sum(event.type.endswith(".delta") for event in events) > 2
        return events.get_final_response()


tools = [{"type": "function", **FUNCTION}]
response = stream(input=QUESTION, tools=tools)
[call] = response.output
result = {"type": "function_call_output", "call_id": call.call_id, "output": get_weather(**json.loads(call.arguments))}
print(stream(previous_response_id=response.id, input=[result], tools=tools).output_text)
print(repr(stream(input=REPORT, text_format=Weather).output_parsed))
