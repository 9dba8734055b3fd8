// The settings panel. It turns its controls into a request's fields, and keeps them across a reload of this tab.
import { element } from "./dom.js";

const STORAGE_KEY = "kogtune.settings";
const objectOf = (properties) => ({
  type: "object", properties, required: Object.keys(properties), additionalProperties: false,
});
const EXAMPLES = {
  tools: [{
    type: "function",
    function: {
      name: "get_weather",
      description: "Get the current weather in a city.",
      parameters: objectOf({ city: { type: "string" } }),
    },
  }],
  schema: objectOf({ city: { type: "string" }, population: { type: "integer" } }),
};

const panel = element("settings");
const controls = [...panel.querySelectorAll("input, select, textarea")];
const isBesideChat = matchMedia("(min-width: 900px)"); // as in the style sheet

function showPanel(isShown) {
  panel.hidden = !isShown;
  element("show-settings").ariaExpanded = isShown;
}

// On a narrow screen, the panel takes the chat's place.
export function revealChat() {
  if (!isBesideChat.matches) showPanel(false);
}

function refuse(control, cause) {
  showPanel(true);
  control.focus();
  throw new Error(`${control.labels[0].firstChild.textContent.trim()}: ${cause}`);
}

// Returns a control's value, or undefined if it is blank.
function valueOf(control) {
  if (!control.validity.valid) refuse(control, control.validationMessage);
  const text = control.value.trim();
  if (!text) return undefined;
  if (control.type !== "textarea") return control.type === "number" ? Number(text) : text;
  try {
    return JSON.parse(text);
  } catch (error) {
    refuse(control, `this is not valid JSON. ${error.message}`);
  }
}

// Returns the request's fields. If a control's value is bad, this shows the control and throws an error that names it.
export function readSettings() {
  const { tools, tool_choice, schema, ...sampling } = Object.fromEntries(controls.map((it) => [it.id, valueOf(it)]));
  return {
    ...sampling,
    ...(tools !== undefined && { tools: [tools].flat(), tool_choice }),
    ...(schema !== undefined && { response_format: { type: "json_schema", json_schema: { name: "answer", schema } } }),
  };
}

const saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
for (const control of controls) control.value = saved[control.id] ?? control.value;
addEventListener("pagehide", () => {
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(Object.fromEntries(controls.map((it) => [it.id, it.value]))));
});

for (const [id, example] of Object.entries(EXAMPLES)) {
  element(`${id}-example`).addEventListener("click", () => { element(id).value = JSON.stringify(example, null, 2); });
}
element("show-settings").addEventListener("click", () => showPanel(panel.hidden));
isBesideChat.addEventListener("change", revealChat);
showPanel(isBesideChat.matches);
