import json

import litellm
from preamble import FUNCTION, KEY, MODEL, QUESTION, REPORT, URL, Weather, get_weather


def stream(**request):
    chunks = list(litellm.completion(f"openai/{MODEL}", api_base=f"{URL}/v1", api_key=KEY, stream=True, **request))
    assert len(chunks) > 4
    return litellm.stream_chunk_builder(chunks).choices[0].message


litellm.disable_hf_tokenizer_download = True
litellm.suppress_debug_info = True  # joining chunks prints a hint for a model that has no price
tools = [{"type": "function", "function": FUNCTION}]
messages = [{"role": "user", "content": QUESTION}]
reply = stream(messages=messages, tools=tools)
[call] = reply.tool_calls
result = get_weather(**json.loads(call.function.arguments))
messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
print(stream(messages=messages, tools=tools).content)
typed = stream(messages=[{"role": "user", "content": REPORT}], response_format=Weather)
print(repr(Weather.model_validate_json(typed.content)))
