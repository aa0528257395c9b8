// The conversation.

import { describe, reply } from "./api.js";
import * as attachments from "./attachments.js";
import { element, render } from "./markdown.js";
import { watchServer } from "./panel.js";

const [scroller, log, composer, draft, send, clear, panel, showPanel] =
  ["scroller", "messages", "composer", "draft", "send", "clear", "panel", "show-panel"].map((id) => document.getElementById(id));
let history = [];
/** Stops the reply in progress, if there is one. */
let running = null;

/** Follows the end, unless the reader has scrolled away from it. */
function following(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

class ReplyView {
  message = { role: "assistant", content: "", reasoning_content: "" };
  thought = element("div");
  reasoning = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.thought);
  answer = element("div", { className: "answer" });
  progress = element("progress", { ariaLabel: "Reading the prompt" });
  note = element("p", { className: "note" });
  article = element("article", { ariaLabel: "Reply", ariaBusy: "true" }, this.reasoning, this.answer, this.progress, this.note);
  frame = null;
  remarks = [];

  add({ choices: [choice], prompt_progress: read, timings }) {
    if (read) {
      Object.assign(this.progress, { max: read.total, value: read.processed });
      this.note.textContent = `Read ${read.processed} of ${read.total} tokens`;
    }
    if (choice.delta.role) [this.progress.hidden, this.note.textContent] = [true, ""];
    this.message.content += choice.delta.content ?? "";
    this.message.reasoning_content += choice.delta.reasoning_content ?? "";
    if (choice.finish_reason === "length") this.remarks.push("The context is full");
    if (timings) {
      const { predicted_n: tokens, predicted_ms: time, cache_n: reused, prompt_n: fresh } = timings;
      const speed = time > 0 ? ` at ${((1000 * (tokens - 1)) / time).toFixed(1)} tok/s` : "";
      this.remarks.push(`${tokens} tokens${speed}`, `${reused} of ${reused + fresh} prompt tokens reused`);
    }
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = null;
    following(() => {
      const { content, reasoning_content: reasoning } = this.message;
      this.reasoning.hidden = !reasoning;
      if (this.thought.textContent !== reasoning) this.thought.textContent = reasoning;
      render(content, this.answer);
    });
  }

  end(error) {
    const isStopped = error?.name === "AbortError";
    if (error) this.remarks = [isStopped ? "Stopped" : `Failed: ${describe(error)}`];
    this.draw();
    following(() => {
      this.note.classList.toggle("bad", Boolean(error) && !isStopped);
      [this.progress.hidden, this.article.ariaBusy, this.note.textContent] = [true, "false", this.remarks.join(" · ")];
    });
  }
}

async function ask(text, files) {
  const content = files.length ? [...files.map((file) => file.part), { type: "text", text }] : text;
  const [view, turns, question] = [new ReplyView(), history, { role: "user", content }];
  log.append(element("article", { className: "user", ariaLabel: "You" }, ...files.map((file) => file.view()), text), view.article);
  scroller.scrollTop = scroller.scrollHeight;
  [running, send.textContent] = [new AbortController(), "Stop"];
  let failure = null;
  try {
    for await (const chunk of reply([...turns, question], running.signal)) view.add(chunk);
  } catch (error) {
    failure = error;
  }
  view.end(failure);
  [running, send.textContent] = [null, "Send"];
  if (!failure || view.message.content || view.message.reasoning_content) {
    turns.push(question, view.message);
  } else if (turns === history) {
    // Nothing came of it, so it can be changed and sent again.
    draft.value ||= text;
    attachments.restore(files);
  }
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const [text, files] = [draft.value, running ? [] : attachments.take()];
  if (running) {
    running.abort();
  } else if (text.trim() || files.length) {
    draft.value = "";
    ask(text, files);
  }
  draft.focus();
});

draft.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) composer.requestSubmit();
});

document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());

clear.addEventListener("click", () => {
  running?.abort();
  history = [];
  log.replaceChildren();
  draft.focus();
});

function setPanel(isOpen) {
  [panel.hidden, showPanel.ariaExpanded] = [!isOpen, String(isOpen)];
}

showPanel.addEventListener("click", () => setPanel(panel.hidden));
setPanel(!matchMedia("(max-width: 800px)").matches);
watchServer();
