// Keeps and renders the conversation, and saves it so that it survives a reload of this tab.
import { Turn } from "./turn.js";

const STORAGE_KEY = "kogtune.chat";
const CUT_BY_RELOAD = "Cut off: the page was reloaded.";
const AT_END_PX = 2;

export class Chat {
  #log;
  #turns = new Map(); // maps each Turn to its elements
  #following = true;
  #scrollTop = 0;
  #frame = null;

  constructor(log) {
    this.#log = log;
    for (const saved of JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? []) {
      this.#add(new Turn({ ...saved, note: saved.note ?? CUT_BY_RELOAD }));
    }
    addEventListener("pagehide", () => this.#save());
    new ResizeObserver(() => this.#keepingPlace(() => {})).observe(log);
  }

  get messages() {
    return [...this.#turns.keys()].flatMap((turn) => turn.messages);
  }

  get last() {
    return [...this.#turns.keys()].at(-1);
  }

  // Starts a turn. With a null question, the model replies to the results typed for the last turn's calls.
  ask(question, isJson) {
    if (question === null) this.last.takeResults();
    this.#log.scrollTop = this.#log.scrollHeight;
    return this.#add(new Turn({ question, isJson }));
  }

  // Tokens come faster than frames, so the Markdown is rendered once a frame.
  extend(turn, delta) {
    turn.extend(delta);
    this.#frame ??= requestAnimationFrame(() => this.#render(turn));
  }

  // Ends a turn. The note says why the reply is incomplete, and is empty if the reply is complete.
  end(turn, note) {
    turn.note = note;
    this.#render(turn);
    this.#save();
  }

  // Undoes `ask`.
  remove(turn) {
    for (const element of this.#turns.get(turn)) element.remove();
    this.#turns.delete(turn);
    this.#cancelFrame();
    if (turn.question === null) this.#keepingPlace(() => this.last.reopenCalls());
    else if (this.last) this.#render(this.last);
    this.#save();
  }

  clear() {
    this.#turns.clear();
    this.#log.replaceChildren();
    this.#save();
  }

  #add(turn) {
    const [previous, elements] = [this.last, turn.createElements()];
    this.#turns.set(turn, elements);
    if (previous) this.#render(previous);
    this.#keepingPlace(() => this.#log.append(...elements));
    this.#render(turn);
    return turn;
  }

  #render(turn) {
    this.#cancelFrame();
    this.#keepingPlace(() => turn.render(turn === this.last));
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
