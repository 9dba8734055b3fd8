// One turn of the chat: a question, and the reply's thoughts, text and tool calls.
import { create } from "./dom.js";
import { toHtml } from "./markdown.js";

// The server never lets the arguments of a call that was cut short become valid JSON.
function isComplete(call) {
  try {
    JSON.parse(call.arguments);
    return true;
  } catch {
    return false;
  }
}

export class Turn {
  question = null; // null if the turn replies to the results of the previous turn's calls
  thoughts = "";
  reply = "";
  calls = []; // each is { id, name, arguments, result }; the result is null until the user gives one
  isJson = false; // a reply that obeys a schema is shown as code, not as Markdown
  note = null; // null until the reply ends; then it says why the reply is incomplete, or is empty

  #thoughts = create("details", { className: "thoughts" }, create("summary", {}, ""), create("p"));
  #text = create("div", { className: "text" });
  #calls = create("form", { className: "calls" });
  #note = create("p", { className: "cut" });
  #wasThinking = false;

  constructor(fields) {
    Object.assign(this, fields);
  }

  get isEmpty() {
    return !this.thoughts && !this.reply && !this.calls.length;
  }

  // The calls that wait for a result from the user.
  get openCalls() {
    return this.note === null ? [] : this.calls.filter((call) => call.result === null && isComplete(call));
  }

  // Chat templates need alternating roles and a result for each call, so whatever wasn't answered is left out.
  get messages() {
    const calls = this.calls.filter((call) => call.result !== null);
    if (!this.reply && !calls.length) return [];
    const answer = { role: "assistant", content: this.reply };
    if (this.thoughts) answer.reasoning_content = this.thoughts;
    if (calls.length) {
      answer.tool_calls = calls.map(({ id, name, arguments: text }) => (
        { id, type: "function", function: { name, arguments: text } }
      ));
    }
    const results = calls.map((call) => ({ role: "tool", tool_call_id: call.id, content: call.result }));
    return [...this.asked, answer, ...results];
  }

  get asked() {
    return this.question === null ? [] : [{ role: "user", content: this.question }];
  }

  // Adds a stream chunk's delta.
  extend({ reasoning_content, content, tool_calls }) {
    this.thoughts += reasoning_content ?? "";
    this.reply += content ?? "";
    for (const { index, id, function: called } of tool_calls ?? []) {
      this.calls[index] ??= { id, name: called.name, arguments: "", result: null };
      this.calls[index].arguments += called.arguments ?? "";
    }
  }

  // Moves what the user has typed for each open call into that call.
  takeResults() {
    const boxes = this.#calls.querySelectorAll("textarea");
    this.openCalls.forEach((call, index) => { call.result = boxes[index].value; });
  }

  // Opens the calls again. Their boxes keep the results, to be sent again.
  reopenCalls() {
    const results = this.calls.map((call) => call.result).filter((result) => result !== null);
    for (const call of this.calls) call.result = null;
    this.render(true);
    this.#calls.querySelectorAll("textarea").forEach((box, index) => { box.value = results[index]; });
  }

  createElements() {
    const answer = create("div", { className: "assistant" }, this.#thoughts, this.#text, this.#calls, this.#note);
    return this.question === null ? [answer] : [create("div", { className: "user" }, this.question), answer];
  }

  // Only the last turn's calls can be answered.
  render(isLast) {
    this.#renderThoughts();
    if (!this.isJson) this.#text.innerHTML = toHtml(this.reply);
    else if (this.reply) this.#text.replaceChildren(create("pre", {}, create("code", { className: "json" }, this.reply)));
    const open = isLast ? this.openCalls : [];
    this.#calls.replaceChildren(...this.calls.map((call) => this.#card(call, open.includes(call))));
    if (open.length) this.#calls.append(create("button", {}, `Send the ${open.length > 1 ? "results" : "result"}`));
    this.#note.textContent = this.note;
  }

  // Thoughts unfold while they stream and fold when they end. At any other time, that is the reader's choice.
  #renderThoughts() {
    const [summary, text] = this.#thoughts.children;
    const isThinking = this.note === null && Boolean(this.thoughts) && !this.reply && !this.calls.length;
    if (isThinking !== this.#wasThinking) this.#thoughts.open = this.#wasThinking = isThinking;
    this.#thoughts.hidden = !this.thoughts.trim();
    summary.firstChild.data = isThinking ? "Thinking…" : "Thoughts";
    text.textContent = this.thoughts.trim();
  }

  #card(call, isOpen) {
    const written = create("code", {}, create("b", {}, call.name), " ", call.arguments);
    const card = create("div", { className: "call" }, written);
    if (isOpen) {
      const name = `The result of ${call.name}`;
      card.append(create("textarea", { rows: 2, required: true, ariaLabel: name, placeholder: name }));
    } else if (call.result !== null) {
      card.append(create("p", { className: "result" }, call.result));
    } else if (this.note !== null) {
      card.append(create("p", { className: "cut" }, isComplete(call) ? "Not answered." : "This call is incomplete."));
    }
    return card;
  }
}
