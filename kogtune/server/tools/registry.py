"""The formats of tool calls, and how a chat template chooses one."""

from kogtune.server.tools.format import ToolFormat
from kogtune.server.tools.formats.gemma import Gemma
from kogtune.server.tools.formats.granite import Granite
from kogtune.server.tools.formats.harmony import Harmony
from kogtune.server.tools.formats.hermes import Hermes
from kogtune.server.tools.formats.llama3 import Llama3
from kogtune.server.tools.formats.mistral import Mistral
from kogtune.server.tools.formats.qwen_xml import QwenXml

FORMATS = QwenXml(), Hermes(), Granite(), Mistral(), Llama3(), Gemma(), Harmony()  # the first that matches is used


def format_for(template: str) -> ToolFormat | None:
    """Return the format that a chat template asks for, or None if it has no tools or no format that we read."""
    return next((each for each in FORMATS if each.is_used_by(template)), None) if "tools" in template else None
