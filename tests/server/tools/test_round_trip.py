"""Replies with calls, streamed to the openai client and sent back."""

import json
import shutil

import openai

from tests.support.replies import tool
from tests.support.servers import Script, in_a_thread
from tests.support.tool_calls import as_json, as_xml

# It lays out an assistant's message as Qwen3.5's template does.
TEMPLATE = """{{ tools | tojson }}
{% for it in messages %}{{ it.role }}: {% if it.role == "assistant" %}<think>
{{ it.reasoning_content | trim }}
</think>

{% endif %}{{ it.content | trim }}{% for call in it.tool_calls %}


<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value | tojson if value is mapping else value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}

{% endfor %}assistant: <think>
{{ "" }}"""
ARGUMENTS = {"code": '    return "<b>"\n', "line": 12, "dry-run": False, "note": None, "tags": {"a": [1]}}
TYPES = {"code": "string", "line": "integer", "dry-run": "boolean", "note": ["string", "null"], "tags": "object"}
OUTPUT = "It needs an edit.\n</think>\n\nEditing.\n\n" + as_xml("edit-file", ARGUMENTS)


def test_a_reply_that_is_sent_back_renders_as_the_model_wrote_it(model, tmp_path, db, monkeypatch):
    folder = shutil.copytree(model("talker"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tools = [tool("edit-file", {"properties": {key: {"type": kind} for key, kind in TYPES.items()}})]
    messages = [{"role": "user", "content": "Fix it."}]
    asked = {"model": "it", "tools": tools, "messages": messages, "extra_body": {"separate_reasoning": True}}

    with in_a_thread(folder, db) as served:
        chat, script = served.client().chat.completions, Script(served, monkeypatch, OUTPUT)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chat.create(**asked, stream=True):
            state.handle_chunk(chunk)
        [streamed], [whole] = state.get_final_completion().choices, chat.create(**asked).choices
        for choice in (streamed, whole):
            [call] = choice.message.tool_calls
            assert (choice.message.reasoning_content, choice.message.content) == ("It needs an edit.", "Editing.")
            assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", ARGUMENTS)

        messages += [whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
        chat.create(**asked, max_tokens=1)
        assert script.prompts[-1].startswith(script.prompts[0] + OUTPUT)


def test_granite_keeps_a_past_call_although_its_template_writes_only_content(model, tmp_path, db, monkeypatch):
    folder = shutil.copytree(model("talker"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "Call {{ tools | tojson }} with <|tool_call|>.{% for it in messages %}[{{ it.role }}]{{ it.content }}"
        "{% endfor %}[assistant]"
    )
    output = f"Looking.<|tool_call|>[{as_json('find', {'city': 'Köln'})}, {as_json('find', {})}]"
    messages = [{"role": "user", "content": "Find it."}]
    asked = {"model": "it", "tools": [tool("find", {})], "messages": messages}

    with in_a_thread(folder, db) as served:
        chat, script = served.client().chat.completions, Script(served, monkeypatch, output)
        reply = chat.create(**asked).choices[0].message
        messages += [reply, *({"role": "tool", "tool_call_id": it.id, "content": "Here."} for it in reply.tool_calls)]
        chat.create(**asked, max_tokens=1)
        assert script.prompts[-1] == script.prompts[0] + output + 2 * "[tool_response]Here." + "[assistant]"
