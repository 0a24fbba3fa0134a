"""One tool loop in each agent library, on its defaults. This runs as a script, in the environment that holds them."""

import asyncio
import json
import sys

WITHOUT_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OTEL_SDK_DISABLED": "true",
}
QUESTION = "What is it like in Oslo?"


def weather(city: str) -> str:
    """Tell the weather in a city."""
    print("The tool ran.")
    return "Rain"


async def with_openai_agents(provider, is_streamed):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", instructions="Be brief.", model="tiny", tools=[function_tool(weather)])
    if not is_streamed:
        return (await Runner.run(agent, QUESTION)).final_output
    async for _ in (result := Runner.run_streamed(agent, QUESTION)).stream_events():
        pass
    return result.final_output


async def with_pydantic_ai(provider, is_streamed):
    from pydantic_ai import Agent

    async def listen(_, events):
        async for _ in events:
            pass

    agent = Agent(f"{provider}:tiny", instructions="Be brief.", tools=[weather])
    return (await agent.run(QUESTION, event_stream_handler=listen if is_streamed else None)).output


async def with_langchain(provider, is_streamed):
    from langchain.agents import create_agent

    agent, inputs = create_agent(f"{provider}:tiny", [weather], system_prompt="Be brief."), {"messages": QUESTION}
    parts = agent.stream(inputs, stream_mode=["values", *["messages"] * is_streamed])
    return [part for mode, part in parts if mode == "values"][-1]["messages"][-1].text


async def with_litellm(provider, is_streamed):
    import litellm

    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    messages = [{"role": "user", "content": QUESTION}]
    while True:
        reply = litellm.completion(f"{provider}/tiny", messages, tools=tools, stream=is_streamed)
        messages.append(
            message := (litellm.stream_chunk_builder(list(reply)) if is_streamed else reply).choices[0].message
        )
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


CLIENTS = ["openai_agents:openai"]
CLIENTS += [f"{name}:{api}" for name in ("pydantic_ai", "langchain", "litellm") for api in ("openai", "anthropic")]

if __name__ == "__main__":
    library, provider = sys.argv[1].split(":")
    print(asyncio.run(globals()[f"with_{library}"](provider, "stream" in sys.argv)))
