// The conversation.

import { describe, post, reply } from "./api.js";
import * as attachments from "./attachments.js";
import * as conversations from "./conversations.js";
import { byId, fit } from "./dom.js";
import { watchServer } from "./panel.js";
import { toEnd } from "./scroll.js";
import * as settings from "./settings.js";
import { TurnView } from "./turn.js";

const [log, composer, draft, send, panel, showPanel] = ["messages", "composer", "draft", "send", "panel", "show-panel"].map(byId);
const DOUBLE_CLICK_MS = 500;
const views = new WeakMap();
let current = conversations.fresh();
/** Stops the reply in progress, if there is one. */
let running = null;
let lastClick = -Infinity;

function message({ role, text, reasoning, files }) {
  if (role === "assistant") return { role, content: text, reasoning_content: reasoning };
  return { role, content: files.length ? [...files.map(attachments.part), { type: "text", text }] : text };
}

const isSent = (turn) => !turn.isLeftOut && (turn.role === "user" || turn.text || turn.reasoning);

function open(conversation) {
  running?.abort();
  current = conversation;
  for (const turn of current.turns) if (!views.has(turn)) views.set(turn, new TurnView(turn, chat));
  log.replaceChildren(...current.turns.map((turn) => views.get(turn).article));
  history.replaceState(null, "", current.turns.length && !byId("show-chats").hidden ? `#${current.id}` : location.pathname);
}

function change(turn, fields) {
  Object.assign(turn, fields);
  views.get(turn).draw();
}

function setRunning(controller) {
  [running, send.textContent] = [controller, controller ? "Stop" : "Send"];
  log.classList.toggle("running", Boolean(controller));
}

function absorb(turn, { choices: [choice], prompt_progress: read, timings }, remarks) {
  const { progress } = views.get(turn);
  if (read) {
    Object.assign(progress, { max: read.total, value: read.processed });
    turn.note = `Read ${read.processed} of ${read.total} tokens`;
  }
  if (choice.delta.role) [progress.hidden, turn.note] = [true, ""];
  if (choice.finish_reason === "length") remarks.push("Cut short: the context is full, or the reply has its most tokens");
  if (timings) {
    const { predicted_n: tokens, predicted_ms: time, cache_n: reused, prompt_n: fresh } = timings;
    const speed = time > 0 ? ` at ${((1000 * (tokens - 1)) / time).toFixed(1)} tok/s` : "";
    remarks.push(`${tokens} tokens${speed}`, `${reused} of ${reused + fresh} prompt tokens reused`);
  }
  change(turn, { text: turn.text + (choice.delta.content ?? ""), reasoning: turn.reasoning + (choice.delta.reasoning_content ?? "") });
}

async function fitsAlone(question) {
  const { model, messages } = settings.fields([message(question)]);
  const { prompt } = await post("apply-template", { model, messages });
  return (await post("tokenize", { model, content: prompt })).tokens.length < settings.model().context;
}

async function explain(error, sent) {
  if (error.name === "AbortError") return { note: "Stopped" };
  if (error.code !== "context_length_exceeded") return { problem: `Failed: ${describe(error)}` };
  if (sent.length > 1 && (await fitsAlone(sent.at(-1)).catch(() => false))) return { problem: "This conversation is full.", isFull: true };
  // It would fail every later message too.
  change(sent.at(-1), { isLeftOut: true });
  return { problem: `This message is too long for the model. Edit it, or send a shorter one. (${describe(error)})` };
}

/** Asks for a reply to the conversation as it stands. */
async function answer() {
  const [conversation, sent, controller] = [current, current.turns.filter(isSent), new AbortController()];
  const [turn, remarks] = [{ role: "assistant", text: "", reasoning: "" }, []];
  conversation.turns.push(turn);
  open(conversation);
  conversations.save(conversation);
  const { article, progress } = views.get(turn);
  [article.ariaBusy, progress.hidden] = ["true", false];
  setRunning(controller);
  toEnd();
  // The model may have been changed since a file was attached, or the server may have been loading.
  for (const asked of sent) for (const file of asked.files ?? []) attachments.check(file).then(() => change(asked, {}), () => {});
  let outcome;
  try {
    for await (const chunk of reply(settings.fields(sent.map(message)), controller.signal)) absorb(turn, chunk, remarks);
    outcome = { note: remarks.join(" · ") };
  } catch (error) {
    outcome = { note: "", ...(await explain(error, sent)) };
  }
  [article.ariaBusy, progress.hidden] = ["false", true];
  change(turn, outcome);
  if (running === controller) setRunning(null);
  if (outcome.problem) toEnd();
  conversations.save(conversation);
}

const questionOf = (turn) => current.turns.slice(0, current.turns.indexOf(turn) + 1).findLast((one) => one.role === "user");

const chat = {
  retry(turn, text) {
    const question = questionOf(turn);
    if (running || !question) return;
    const at = current.turns.indexOf(question);
    const turns = [...current.turns.slice(0, at), { ...question, text: text ?? question.text, isLeftOut: false }];
    // Later questions are not lost: they stay in the list, with the conversation as it was.
    current = current.turns.length > at + 2 ? conversations.fresh(turns) : { ...current, turns };
    answer();
  },
  edit(turn, text) {
    if (turn.role === "user") return chat.retry(turn, text);
    change(turn, { text, note: "Edited" });
    return conversations.save(current);
  },
  remove(turn) {
    open({ ...current, turns: current.turns.filter((other) => other !== turn) });
    conversations.save(current);
  },
  forgetOldest(turn) {
    if (running) return;
    const seen = current.turns.slice(0, current.turns.indexOf(questionOf(turn))).filter(isSent);
    const firstKept = seen.findIndex((one, at) => at >= seen.length / 2 && one.role === "user");
    for (const old of firstKept < 0 ? seen : seen.slice(0, firstKept)) change(old, { isLeftOut: true });
    chat.retry(turn);
  },
  startOver(turn) {
    if (running) return;
    current = conversations.fresh([{ ...questionOf(turn) }]);
    answer();
  },
};

composer.addEventListener("submit", async (event) => {
  event.preventDefault();
  draft.focus();
  if (running) return running.abort();
  const [files, text] = [await attachments.take(), draft.value];
  if (!text.trim() && !files.length) return undefined;
  draft.value = "";
  fit(draft);
  current.turns.push({ role: "user", text, files });
  return answer();
});

// The second click of a double one would land on Stop.
send.addEventListener("click", (event) => {
  if (event.timeStamp - lastClick < DOUBLE_CLICK_MS) event.preventDefault();
  else lastClick = event.timeStamp;
});
draft.addEventListener("input", () => fit(draft));
draft.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) composer.requestSubmit();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && !document.querySelector("dialog[open]") && running?.abort());
byId("clear").addEventListener("click", () => [open(conversations.fresh()), draft.focus()]);

function setPanel(isOpen) {
  [panel.hidden, showPanel.ariaExpanded] = [!isOpen, String(isOpen)];
}

async function startKeeping() {
  settings.startKeeping();
  const deleted = (id) => id === current.id && [(current.isDeleted = true), open(conversations.fresh())];
  await conversations.startKeeping({ open: (chosen) => [open(chosen), toEnd()], deleted });
  const linked = await conversations.find(location.hash.slice(1));
  if (linked && !current.turns.length) open(linked);
}

showPanel.addEventListener("click", () => setPanel(panel.hidden));
setPanel(!matchMedia("(max-width: 800px)").matches);
let wasPrivate;
watchServer((status) => {
  // Another server may have taken this address, so what this one allows is asked afresh.
  if (wasPrivate === false && status.private) location.reload();
  if (wasPrivate === undefined && !status.private) startKeeping();
  wasPrivate ??= status.private;
  byId("keeps").textContent = wasPrivate ? "This page keeps nothing once you close it." : "This browser keeps your conversations, until you delete them.";
  settings.offer(status.models);
});
