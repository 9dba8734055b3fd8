// Runs the page: sends the form's message, streams the reply, and shows its speed and token counts.
import { fetchModel, openChat } from "./api.js";
import { Chat } from "./chat.js";
import { element } from "./dom.js";
import { readSettings, revealChat } from "./settings.js";

const MODEL_POLL_MS = 3000; // the server may be restarted with another model
const TOO_LONG = ["context_length_exceeded", "request_too_large"];

const show = (id, text) => { element(id).textContent = text; };
const rounded = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 100 ? 1 : 0 });
const apiKey = () => element("key").value.trim();

const chat = new Chat(element("chat"));
let context = null; // the model's context length, in tokens
let running = null; // the AbortController of the reply under way

const theContext = () => `the model's context${context ? ` of ${rounded(context)} tokens` : ""}`;

function showSetup({ backend, config_source, config, quantization, random_weights }) {
  const settings = Object.entries(config).map(([name, value]) => `${name}=${value}`).join(" ");
  const warning = random_weights ? "Random weights, so the text means nothing. " : "";
  const weights = quantization ? `${quantization} weights, ` : "";
  show("config", `${warning}${weights}${backend} backend, ${config_source} config: ${settings}`);
}

async function showModel() {
  const model = await fetchModel(apiKey());
  context = model.max_model_len;
  show("model", model.id);
  showSetup(model.kogtune);
}

function showError(error) {
  if (error.code === "invalid_api_key") element("key-label").hidden = false;
  if (!TOO_LONG.includes(error.code)) show("error", error.message);
  else if (chat.messages.length) show("error", `This chat has outgrown ${theContext()}. Press New chat to go on.`);
  else show("error", `This message is too long for ${theContext()}. Shorten it and send it again.`);
}

function clearFigures() {
  for (const id of ["speed", "first-token", "tokens", "cached", "drafts"]) show(id, "–");
}

// Speed is timed in the browser. A chunk may hold several tokens, so the count comes from its `usage` field.
function showUsage({ completion_tokens: tokens, prompt_tokens, prompt_tokens_details }, first) {
  const seconds = (performance.now() - first.time) / 1000;
  first.tokens ??= tokens;
  show("tokens", tokens);
  if (tokens > first.tokens && seconds > 0) show("speed", rounded((tokens - first.tokens) / seconds));
  if (prompt_tokens_details) show("cached", `${prompt_tokens_details.cached_tokens} / ${prompt_tokens}`);
}

// Returns the note for a reply that reached a limit, or "" for a complete reply.
async function streamReply(turn, settings) {
  const body = { ...settings, messages: [...chat.messages, ...turn.asked], separate_reasoning: true };
  if (turn.question === null) delete body.tool_choice; // otherwise the model could never stop calling
  const asked = performance.now();
  const chunks = await openChat(body, apiKey(), running.signal);
  const first = { time: performance.now(), tokens: null };
  show("first-token", rounded(first.time - asked));
  let reason, usage, drafts;
  for await (const chunk of chunks) {
    show("model", chunk.model);
    chat.extend(turn, chunk.choices[0]?.delta ?? {});
    reason ??= chunk.choices[0]?.finish_reason;
    if (chunk.kogtune) showSetup(chunk.kogtune);
    if (chunk.usage) showUsage((usage = chunk.usage), first);
    if (chunk.kogtune?.drafted_tokens) drafts = chunk.kogtune;
  }
  if (drafts) show("drafts", `${usage.completion_tokens - drafts.steps} / ${drafts.drafted_tokens}`);
  if (reason !== "length") return turn.reply || turn.calls.length ? "" : "The model's reply was empty.";
  if (usage.completion_tokens === body.max_tokens) return "Cut off at Max tokens. Raise it for longer replies.";
  return `Cut off: this chat has filled ${theContext()}. Press New chat to go on.`;
}

function endEarly(turn, error) {
  if (running.signal.aborted) return chat.end(turn, turn.isEmpty ? "Stopped before the reply began." : "Stopped.");
  if (!turn.isEmpty) {
    chat.end(turn, "Cut off by an error.");
  } else if (turn.question !== null && element("prompt").value) {
    chat.end(turn, "Not answered.");
  } else { // put the question or the results back in their boxes, to be sent again
    chat.remove(turn);
    if (turn.question !== null) element("prompt").value = turn.question;
  }
  showError(error);
}

function setRunning(controller) {
  running = controller;
  element("send").disabled = element("clear").disabled = Boolean(running);
  element("stop").disabled = !running;
}

// Sends a question, or with null, the results of the last turn's calls.
async function ask(question) {
  const settings = readSettings();
  revealChat();
  const turn = chat.ask(question, "response_format" in settings);
  if (question === null) element("prompt").focus();
  else element("prompt").value = "";
  show("error", "");
  clearFigures();
  setRunning(new AbortController());
  try {
    chat.end(turn, await streamReply(turn, settings));
  } catch (error) {
    endEarly(turn, error);
  } finally {
    setRunning(null);
  }
}

// Both the message's form and a turn's form of results submit here.
function submit(event) {
  event.preventDefault();
  const question = event.target === element("form") ? element("prompt").value : null;
  if (!running && question?.trim() !== "") ask(question).catch(showError);
}

function startOver() {
  chat.clear();
  show("error", "");
  clearFigures();
  element("prompt").focus();
}

const connect = () => showModel().then(() => show("error", ""), showError);

addEventListener("submit", submit);
element("stop").addEventListener("click", () => running?.abort());
element("clear").addEventListener("click", startOver);
element("key").addEventListener("change", connect);
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && event.target.matches("form textarea")) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});
// A failed poll shows no error. Sending the next message will report what is wrong.
setInterval(() => document.hidden || running || showModel().catch(() => {}), MODEL_POLL_MS);
connect();
