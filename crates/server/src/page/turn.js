// One message on the page, with what can be done to it.

import * as attachments from "./attachments.js";
import { button, copy, element, fit, setText } from "./dom.js";
import { Markdown } from "./markdown.js";

export class TurnView {
  thought = element("div");
  reasoning = element("details", {}, element("summary", {}, "Reasoning"), this.thought);
  markdown = new Markdown();
  progress = element("progress", { ariaLabel: "Reading the prompt", hidden: true });
  note = element("p", { className: "note" });
  problem = element("div", { className: "notice", role: "alert" });
  article = element("article");
  asSource = false;

  /** `chat` has what changes the conversation. */
  constructor(turn, chat) {
    Object.assign(this, { turn, chat, isUser: turn.role === "user" });
    const toggle = button("Source", () => [(toggle.ariaPressed = String((this.asSource = !this.asSource))), this.draw()]);
    const actions = element("div", { className: "actions" },
      button("Copy", ({ target }) => copy(turn.text, target)),
      ...(this.isUser ? [] : [toggle]),
      button("Edit", () => this.edit(), { className: "idle" }),
      button("Retry", () => chat.retry(turn), { className: "idle" }),
      button("Delete", () => chat.remove(turn), { className: "idle" }));
    this.body = this.isUser ? element("div", { className: "user" }) : element("div", {}, this.reasoning, this.markdown.node);
    Object.assign(this.article, { ariaLabel: this.isUser ? "You" : "Reply", className: this.isUser ? "mine" : "" });
    this.article.append(this.body, this.progress, this.note, this.problem, actions);
    this.draw();
  }

  draw() {
    const { turn, chat } = this;
    const isRunning = this.article.ariaBusy === "true";
    if (this.isUser) {
      this.body.replaceChildren(...turn.files.map(attachments.view), turn.text);
    } else {
      this.reasoning.hidden = !turn.reasoning;
      setText(this.reasoning.firstChild, isRunning && !turn.text ? "Reasoning…" : "Reasoning");
      setText(this.thought, turn.reasoning);
      this.markdown.show(turn.text, { isWhole: !isRunning, asSource: this.asSource });
    }
    this.article.classList.toggle("left-out", Boolean(turn.isLeftOut));
    setText(this.note, turn.isLeftOut ? "The model no longer sees this message." : (turn.note ?? ""));
    const ways = turn.isFull ? [button("Forget the oldest messages", () => chat.forgetOldest(turn)), button("Start a new chat", () => chat.startOver(turn))] : [];
    const problems = [turn.problem, ...(turn.files ?? []).map((file) => file.warning)].filter(Boolean);
    this.problem.replaceChildren(...problems.map((text) => element("p", {}, text)), ...ways);
  }

  edit() {
    if (this.body.hidden) return;
    const box = element("textarea", { value: this.turn.text, ariaLabel: "Edited text", oninput: () => fit(box) });
    const close = () => [editor.remove(), (this.body.hidden = false)];
    const apply = button(this.isUser ? "Send again" : "Save", () => [close(), this.chat.edit(this.turn, box.value)], { className: "idle" });
    const editor = element("div", { className: "editor" }, box, apply, button("Cancel", close));
    this.body.hidden = true;
    this.body.after(editor);
    fit(box);
    box.focus();
  }
}
