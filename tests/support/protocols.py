"""A server whose chat template has tools and thoughts, for the tests of the Responses and Messages protocols."""

import json
import shutil
from contextlib import contextmanager

import anthropic

from tests.support.servers import in_a_thread

# A stand-in for Qwen3's template, which shows everything that it is given.
TEMPLATE = """{% if tools %}tools: {{ tools | tojson }}
{% endif %}{% if reasoning_effort %}effort: {{ reasoning_effort }}
{% endif %}{% if thinking_budget %}budget: {{ thinking_budget }}
{% endif %}{% for it in messages %}{{ it.role }}{{ " " + it.tool_call_id if it.tool_call_id }}: \
{{ "<think>" + it.reasoning_content + "</think>" if it.reasoning_content }}{{ it.content }}\
{% for call in it.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ "\n" }}\
{% endfor %}{% if add_generation_prompt %}assistant:{{ "<think></think>" if enable_thinking is false }}{% endif %}"""
MAX_CONTEXT = 512
KEY = "sesame"

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "서울"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


@contextmanager
def with_tools_and_thoughts(model, tmp_path_factory):
    folder = shutil.copytree(model("talker"), tmp_path_factory.mktemp("protocols") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with in_a_thread(folder, folder.parent / "store.duckdb", api_key=KEY, max_context=MAX_CONTEXT) as served:
        yield served


def anthropic_client(served, api_key=KEY):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=served.url, api_key=api_key, max_retries=0, http_client=direct)


def ask(served, path, body):
    """Return the status, and the JSON body or the stream's events."""
    return served.ask(body, path, {"Authorization": f"Bearer {KEY}"})


def fail_after_one_step(served, monkeypatch):
    """Make the next launch fail once its stream has begun."""
    backend = served.engine.core.backend
    usual = backend.run

    def run(batch):
        monkeypatch.setattr(backend, "run", usual)
        steps = usual(batch)
        yield next(steps)
        steps.close()
        raise RuntimeError("it broke")

    monkeypatch.setattr(backend, "run", run)
