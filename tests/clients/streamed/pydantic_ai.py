import asyncio

from preamble import KEY, MODEL, QUESTION, URL, Weather, get_weather
from pydantic_ai import Agent, PartDeltaEvent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider


async def stream(agent):
    seen = []

    async def collect(_context, events):
        seen.extend([event async for event in events])

    result = await agent.run(QUESTION, event_stream_handler=collect)
    assert sum(isinstance(event, PartDeltaEvent) for event in seen) > 4
    return result.output


async def main():
    model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(base_url=f"{URL}/v1", api_key=KEY))
    print(await stream(Agent(model, tools=[get_weather])))
    print(repr(await stream(Agent(model, tools=[get_weather], output_type=Weather))))


asyncio.run(main())
