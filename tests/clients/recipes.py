"""Reads the recipes in docs/clients.md, and runs them as a user would: each in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

HERE = Path(__file__).parent
DOCS = HERE.parent.parent / "docs"
TEMPLATE = DOCS / "smollm2-tools.jinja"
NAME, URL = "smol", "http://127.0.0.1:8000"  # as on the page

# This is a recipe's whole environment, so that it inherits no key, proxy or tracing setting.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # otherwise it loads any .env file that it finds
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


def _python_in(markdown):
    return "".join(re.findall(r"^```python\n(.*?)^```$", markdown, re.DOTALL | re.MULTILINE))


def _slug(section):
    return re.sub(r"\W+", "_", section.partition("\n")[0].lower())


_opening, *_sections = (DOCS / "clients.md").read_text().split("\n## ")
PREAMBLE = _python_in(_opening)
RECIPES = {_slug(section): code for section in _sections if (code := _python_in(section))}


def whole(client):
    return PREAMBLE + RECIPES[client]


def streamed(client):
    """Return the recipe's twin, which streams the same requests and prints the same lines."""
    return (HERE / "streamed" / f"{client}.py").read_text()


def run(code, url, folder, timeout_s=300):
    """Run `code` against the server at `url`, and return the lines that it prints. It may import `preamble`."""
    for name, source in {"preamble.py": PREAMBLE, "recipe.py": code}.items():
        (folder / name).write_text(source.replace(URL, url))
    command = [sys.executable, "-P", HERE / "confined.py", str(urlsplit(url).port), "recipe.py"]
    environment = OFFLINE | {"HOME": str(folder), "PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=timeout_s)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()
