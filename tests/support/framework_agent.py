"""A plain agent: Pydantic AI inside the stock A2A SDK's server. It knows no harness."""

from a2a.helpers.proto_helpers import new_text_message
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from support.sdk_agent import SdkAgent


def opening_hours(day: str) -> str:
    """When the reading room is open."""
    return f"{day}: 9 to 5"


class Librarian(SdkAgent):
    def __init__(self, tools=(opening_hours,)):
        super().__init__()
        self.agent = Agent(instructions="You are a librarian.", tools=tools)

    async def execute(self, context, event_queue):
        grant = context.message.metadata
        provider = OpenAIProvider(f"{grant['dd.grant_url']}/v1", api_key=grant["dd.grant_token"])
        model = OpenAIChatModel("default", provider=provider)
        async with self.agent.run_stream(context.get_user_input(), model=model) as result:
            await event_queue.enqueue_event(new_text_message(await result.get_output()))
