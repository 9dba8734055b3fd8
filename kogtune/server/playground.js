// Whatever the model or the server says goes into the page as text, never as markup.
const element = (id) => document.getElementById(id);
const show = (id, text) => { element(id).textContent = text; };
const rounded = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 100 ? 1 : 0 });

let messages = [];
let running = null; // the AbortController of the reply under way

async function call(path, options = {}) {
  const key = element("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    element("key-label").hidden = false;
    throw new Error("Enter this server's API key below.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}

function showSetup({ backend, config_source, config, random_weights }) {
  const settings = Object.entries(config).map(([name, value]) => `${name}=${value}`).join(" ");
  const warning = random_weights ? "Random weights, so the text means nothing. " : "";
  show("config", `${warning}${backend} backend, ${config_source} config: ${settings}`);
}

async function showModel() {
  const [model] = (await (await call("v1/models")).json()).data;
  show("model", model.id);
  show("error", "");
  showSetup(model.kogtune);
}

function addMessage(role, content) {
  const paragraph = Object.assign(document.createElement("p"), { className: role, textContent: content });
  element("chat").append(paragraph);
  return paragraph;
}

// Speeds are as this page sees them. A chunk may hold several tokens, so they are counted by its usage.
async function streamReply(conversation, paragraph) {
  const body = { messages: conversation, stream: true };
  body.stream_options = { include_usage: true, continuous_usage_stats: true };
  for (const name of ["temperature", "top_p", "max_tokens"]) {
    if (element(name).value) body[name] = Number(element(name).value);
  }
  const text = paragraph.appendChild(document.createTextNode(""));
  const asked = performance.now();
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: running.signal });
  const first = performance.now(); // the headers come with the first text
  show("first-token", rounded(first - asked));
  let firstTokens = null;
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    if (chunk.kogtune) showSetup(chunk.kogtune);
    text.appendData(chunk.choices[0]?.delta.content ?? "");
    if (!chunk.usage) continue;
    const { completion_tokens: tokens, prompt_tokens, prompt_tokens_details } = chunk.usage;
    const seconds = (performance.now() - first) / 1000;
    firstTokens ??= tokens;
    show("tokens", tokens);
    if (tokens > firstTokens && seconds > 0) show("speed", rounded((tokens - firstTokens) / seconds));
    if (prompt_tokens_details) show("cached", `${prompt_tokens_details.cached_tokens} / ${prompt_tokens}`);
  }
}

function setRunning(controller) {
  running = controller;
  element("send").disabled = element("clear").disabled = Boolean(running);
  element("stop").disabled = !running;
}

async function send(event) {
  event.preventDefault();
  if (running) return;
  const question = { role: "user", content: element("prompt").value };
  const [asked, answer] = [addMessage("user", question.content), addMessage("assistant", "")];
  element("prompt").value = "";
  show("error", "");
  for (const id of ["speed", "first-token", "tokens", "cached"]) show(id, "–");
  setRunning(new AbortController());
  const following = new ResizeObserver(() => answer.scrollIntoView({ block: "end" }));
  following.observe(answer);
  let failed = false;
  try {
    await streamReply([...messages, question], answer);
  } catch (error) {
    failed = !answer.textContent;
    if (error.name !== "AbortError") show("error", error.message);
  }
  following.disconnect();
  answer.scrollIntoView({ block: "end" });
  if (failed) { // the question goes back to be sent again
    asked.remove();
    answer.remove();
    element("prompt").value = question.content + element("prompt").value;
  } else {
    messages.push(question, { role: "assistant", content: answer.textContent });
  }
  setRunning(null);
}

const refresh = () => showModel().catch((error) => show("error", error.message));
element("form").addEventListener("submit", send);
element("stop").addEventListener("click", () => running?.abort());
element("key").addEventListener("change", refresh);
element("clear").addEventListener("click", () => {
  messages = [];
  element("chat").replaceChildren();
});
element("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    element("form").requestSubmit();
  }
});
refresh();
