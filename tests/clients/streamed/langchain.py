from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from preamble import KEY, MODEL, QUESTION, URL, Weather, get_weather


def stream(agent):
    question = {"messages": [{"role": "user", "content": QUESTION}]}
    events = list(agent.stream(question, stream_mode=["messages", "values"]))
    chunks = [event[0] for mode, event in events if mode == "messages"]
    assert sum(bool(getattr(chunk, "tool_call_chunks", None)) for chunk in chunks) > 2
    return [event for mode, event in events if mode == "values"][-1]


model = ChatOpenAI(model=MODEL, base_url=f"{URL}/v1", api_key=KEY)
print(stream(create_agent(model, tools=[get_weather]))["messages"][-1].content)
print(repr(stream(create_agent(model, tools=[get_weather], response_format=Weather))["structured_response"]))
