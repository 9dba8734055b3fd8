import asyncio

from agents import Agent, Runner, function_tool, set_default_openai_client, set_tracing_disabled
from openai import AsyncOpenAI
from preamble import KEY, MODEL, QUESTION, URL, Weather, get_weather


async def stream(agent):
    run = Runner.run_streamed(agent, QUESTION)
    kinds = [event.data.type async for event in run.stream_events() if event.type == "raw_response_event"]
    assert kinds.count("response.function_call_arguments.delta") > 2
    assert kinds.count("response.output_text.delta") > 2
    return run.final_output


async def main():
    set_tracing_disabled(True)
    set_default_openai_client(AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY), use_for_tracing=False)
    agent = Agent(name="Forecaster", model=MODEL, tools=[function_tool(get_weather)])
    print(await stream(agent))
    print(repr(await stream(agent.clone(output_type=Weather))))


asyncio.run(main())
