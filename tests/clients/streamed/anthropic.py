from anthropic import Anthropic
from preamble import CITY, KEY, MODEL, QUESTION, REPORT, URL, Weather, get_weather


def stream(**request):
    with Anthropic(base_url=URL, api_key=KEY).messages.stream(model=MODEL, max_tokens=256, **request) as events:
        assert sum(event.type == "content_block_delta" for event in events) > 2
        return events.get_final_message()


tools = [
    {"name": "get_weather", "description": get_weather.__doc__, "input_schema": CITY, "eager_input_streaming": True}
]
messages = [{"role": "user", "content": QUESTION}]
[call] = stream(messages=messages, tools=tools).content
result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
print(stream(messages=messages, tools=tools).content[0].text)
print(repr(stream(messages=[{"role": "user", "content": REPORT}], output_format=Weather).parsed_output))
