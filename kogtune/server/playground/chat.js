// Keeps and renders the conversation, and saves it so that it survives a reload of this tab.
import { toHtml } from "./markdown.js";

const STORAGE_KEY = "kogtune.chat";
const CUT_BY_RELOAD = "Cut off: the page was reloaded.";
const AT_END_PX = 2;

const create = (tag, className, textContent = "") =>
  Object.assign(document.createElement(tag), { className, textContent });

export class Chat {
  #log;
  #turns = new Map(); // maps { question, reply, note } to its elements; the note is null until the reply ends
  #following = true;
  #scrollTop = 0;
  #frame = null;

  constructor(log) {
    this.#log = log;
    for (const turn of JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? []) {
      this.#add({ ...turn, note: turn.note ?? CUT_BY_RELOAD });
    }
    addEventListener("pagehide", () => this.#save());
    new ResizeObserver(() => this.#keepingPlace(() => {})).observe(log);
  }

  // Returns the chat's messages. An unanswered question is left out, since chat templates need alternating roles.
  get messages() {
    return [...this.#turns.keys()].filter((turn) => turn.reply).flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.reply },
    ]);
  }

  ask(question) {
    this.#log.scrollTop = this.#log.scrollHeight;
    return this.#add({ question, reply: "", note: null });
  }

  // Tokens come faster than frames, so the Markdown is rendered once a frame.
  extend(turn, text) {
    turn.reply += text;
    this.#frame ??= requestAnimationFrame(() => this.#render(turn));
  }

  // Ends a turn. The note says why the reply is incomplete, and is empty if the reply is complete.
  end(turn, note) {
    turn.note = note;
    this.#render(turn);
    this.#save();
  }

  remove(turn) {
    for (const element of this.#turns.get(turn)) element.remove();
    this.#turns.delete(turn);
    this.#cancelFrame();
    this.#save();
  }

  clear() {
    this.#turns.clear();
    this.#log.replaceChildren();
    this.#save();
  }

  #add(turn) {
    const elements = [create("div", "user", turn.question), create("div", "assistant")];
    this.#turns.set(turn, elements);
    this.#keepingPlace(() => this.#log.append(...elements));
    this.#render(turn);
    return turn;
  }

  #render(turn) {
    this.#cancelFrame();
    const [, answer] = this.#turns.get(turn);
    this.#keepingPlace(() => {
      answer.innerHTML = toHtml(turn.reply);
      if (turn.note) answer.append(create("p", "cut", turn.note));
    });
  }

  #cancelFrame() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
  }

  // Applies a change and scrolls to the end, unless the reader has scrolled up and not yet returned to the end.
  #keepingPlace(change) {
    const log = this.#log;
    if (log.scrollHeight - log.scrollTop - log.clientHeight <= AT_END_PX) this.#following = true;
    else if (log.scrollTop < this.#scrollTop) this.#following = false;
    change();
    if (this.#following) log.scrollTop = log.scrollHeight;
    this.#scrollTop = log.scrollTop;
  }

  #save() {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...this.#turns.keys()]));
  }
}
